import io
import sys

from drgrpo.run.display import Display

METRICS = {"step": 7, "reward": 0.25, "kl": None, "frac_reward_zero_std": 0.5, "tokens_per_second": 12345.6}
MARKUP = "[bold red]x[/nothing] \x1b]0;title\x07 \u202e"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_piped_output_is_a_plain_line_a_step(capsys):
    with Display() as display:
        display.step(METRICS, 0.7)
    assert capsys.readouterr().out == "step 7 (70%) | reward 0.250 | no contrast 50% | 12,346 tokens/s\n"


def test_contrast_is_not_shown_without_a_reward(capsys):
    with Display() as display:
        display.step(METRICS | {"reward": None}, 0.7)
    assert capsys.readouterr().out == "step 7 (70%) | 12,346 tokens/s\n"


def test_a_terminal_gets_a_live_display_in_which_text_stays_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    with Display() as display:
        display.step(METRICS, 0.7)
        display.line(MARKUP)
    shown = screen.getvalue()
    assert all(text in shown for text in ("step 7", "70%", "reward 0.250", "\x1b[?25l"))
    assert r"[bold red]x[/nothing] \x1b]0;title\x07 \u202e" in shown
