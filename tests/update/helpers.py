"""A saved batch with every awkward kind of row, and an oracle that shares no code with the update."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from drgrpo.config import Config
from drgrpo.trajectory import Rollout
from drgrpo.update import Updater
from drgrpo.update.objectives import advantages
from drgrpo.utils.distributed import World
from tests.models import EOS, PAD, tiny_model

LIMIT = 9
PROMPT_LENGTHS = [5, 1, 11, 3]
# One-token answers, truncated rows and padding.
LENGTHS = [[1, LIMIT, 4], [6, 2, LIMIT], [3, 1, 7], [1, 1, 1]]
# The third group has no contrast.
REWARDS = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.5], [0.1, 0.1, 0.1], [1.0, 0.0, 1.0]]


def small_model(family="qwen2", **overrides):
    if family != "gpt2":
        return tiny_model(family, **{"hidden_size": 48, "tie_word_embeddings": family == "qwen2"} | overrides)
    # Learned positions, and dropout that is on until someone turns it off.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32, "initializer_range": 0.1}
        return GPT2LMHeadModel(GPT2Config(vocab_size=97, bos_token_id=EOS, eos_token_id=EOS, **shape)).eval()


@dataclass
class Batch:
    prompts: list
    rollout: Rollout
    advantages: torch.Tensor

    def step(self, updater, learning_rate=0.0, keep=None):
        return updater.step(self.prompts, self.rollout, self.advantages, learning_rate, keep)

    def part(self, prompts):
        size = len(self.advantages) // len(self.prompts)
        rows = slice(prompts.start * size, prompts.stop * size)
        rollout = Rollout(*(values[rows] for values in vars(self.rollout).values()))
        return Batch(self.prompts[prompts], rollout, self.advantages[rows])

    def rows(self):
        size = len(self.advantages) // len(self.prompts)
        return [(self.prompts[row // size], tokens) for row, tokens in enumerate(self.rollout.token_lists())]


def saved_batch(model, rewards=REWARDS, lengths=LENGTHS, prompt_lengths=PROMPT_LENGTHS, temperature=1.0, width=None):
    """Random tokens, with the log-probabilities that `model` would have sampled them at."""
    generator = torch.Generator().manual_seed(0)
    # The padding id occurs in prompts too: an embedding gives its row no gradient.
    prompts = [[PAD, *torch.randint(2, 97, (n - 1,), generator=generator).tolist()] for n in prompt_lengths]
    lengths = torch.tensor(lengths).flatten()
    tokens = torch.full((len(lengths), width or int(lengths.max())), PAD)
    logprobs = torch.zeros(tokens.shape)
    for row, length in enumerate(lengths.tolist()):
        tokens[row, :length] = torch.randint(2, 97, (length,), generator=generator)
        if length < LIMIT:
            tokens[row, length - 1] = EOS
        prompt = prompts[row * len(prompts) // len(lengths)]
        logprobs[row, :length] = logprobs_alone(model, prompt, tokens[row, :length].tolist(), temperature).detach()
    rollout = Rollout(*(each.to(model.device) for each in (tokens, logprobs, lengths, lengths >= LIMIT)))
    return Batch(prompts, rollout, advantages(torch.tensor(rewards)).flatten())


def logprobs_alone(model, prompt, completion, temperature=1.0):
    ids = torch.tensor([prompt + completion], device=model.device)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)[range(len(completion)), completion]


def backward_by_hand(model, batch, old=None, reference=None, beta=0.0, low=0.2, high=0.2, temperature=1.0):
    """Dr. GRPO, a row at a time. Returns the loss, each row's log-probabilities and the gradients."""
    model.zero_grad()
    scores = [logprobs_alone(model, *row, temperature) for row in batch.rows()]
    loss = 0
    for index, (new, advantage) in enumerate(zip(scores, batch.advantages.tolist(), strict=True)):
        ratio = (new - (new.detach() if old is None else old[index])).exp()
        loss -= advantage * (ratio.clamp(max=1 + high) if advantage > 0 else ratio.clamp(min=1 - low)).sum()
        if beta:
            gap = logprobs_alone(reference, *batch.rows()[index], temperature).detach() - new
            loss += beta * (gap.exp() - gap - 1).sum()
    loss = loss / (len(scores) * LIMIT)
    loss.backward()
    found = {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}
    return loss.item(), [each.detach() for each in scores], found


def make_updater(model, world=None, **settings):
    # Clipping would hide a gradient of the wrong size.
    defaults = {"dtype": "float32", "max_completion_length": LIMIT, "max_grad_norm": 1e9, "compile_layers": False}
    return Updater(model, Config(**defaults | {"beta": 0.0, "num_iterations": 1} | settings), world or World())


@contextlib.contextmanager
def varlen_on_the_cpu():
    """An updater that is made inside attends through `varlen_attention`, as on a GPU."""
    with mock.patch("drgrpo.update.forward.has_varlen_kernel", return_value=True) as has_kernel:
        yield
    assert has_kernel.called


def gradients(updater):
    """Of the last inner epoch."""
    return {name: master.grad.clone() for name, master in updater.optimizer.masters.items()}


def masters(updater):
    return {name: master.detach().clone() for name, master in updater.optimizer.masters.items()}


def distance(found, expected):
    """The largest error of any one tensor, relative to that tensor's norm or to a thousandth of the largest norm."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(value.norm() for value in expected.values())
    assert floor > 0
    errors = [(found[name] - value).norm() / value.norm().clamp(min=floor) for name, value in expected.items()]
    return float(torch.stack(errors).max())
