"""A hybrid's plain calls go to the engine, and all others run as with sdpa."""

import pytest
import torch

from tests.hf.helpers import CACHE, generate, pair, prompts
from tests.models import HYBRIDS


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"no_repeat_ngram_size": 2}, {"use_cache": False}], ids=str)
def test_tokens_equal_those_of_sdpa(family, options, engine_calls):
    stock, switched = pair(family)
    assert generate(switched, **options).equal(generate(stock, **options))
    assert len(engine_calls) == (not options)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_second_turn_goes_on_from_the_cache_that_the_first_returned(family):
    def two_turns(model):
        first = generate(model, prompts([5]), return_dict_in_generate=True)
        input_ids = torch.cat((first.sequences, torch.tensor([[7, 8]])), dim=1)
        return generate(model, {"input_ids": input_ids, CACHE: first[CACHE]})

    assert torch.equal(*map(two_turns, pair(family)))
