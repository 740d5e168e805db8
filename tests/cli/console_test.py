import contextlib
import functools
import io
import logging
import os
import pty
import re
from unittest import mock

from absl.testing import absltest, parameterized

from mlm import console

NOTE = "loss 4.123 (baseline 6.145), 145,000 tokens/s"


def on_a_terminal(columns, work=None, **environment):
    """All that is written to a terminal of so many columns."""
    screen, terminal = pty.openpty()
    with (
        os.fdopen(screen, "rb", buffering=0) as reader,
        os.fdopen(terminal, "w", encoding="utf-8") as writer,
        mock.patch.dict(os.environ, {"TERM": "xterm", "COLUMNS": str(columns)} | environment, clear=True),
        mock.patch.object(console, "_terminal", functools.cache(console._terminal.__wrapped__)),
        mock.patch.object(console, "_SECONDS_BETWEEN_DRAWINGS", 0),
    ):
        with contextlib.redirect_stderr(writer), console.Progress("Training", 20_000, unit="steps") as bar:
            bar.update(12_345, NOTE)
            if work:
                work()
        writer.close()
        shown = b""
        with contextlib.suppress(OSError):
            while block := os.read(reader.fileno(), 4096):
                shown += block
    return shown.decode()


class ProgressTest(parameterized.TestCase):
    def test_a_narrow_bar_keeps_the_metrics_and_a_wide_one_also_shows_the_count(self):
        self.assertRegex(on_a_terminal(80), rf"━.* Training: {re.escape(NOTE)}, 00:00 left")
        self.assertIn(f"12,345/20,000 steps, {NOTE}", on_a_terminal(120))

    def test_text_is_neither_markup_nor_wrapped_and_the_bars_are_drawn_again_below_it(self):
        def work():
            with console.Progress("[/red]:smile:", 2):
                console.log.info(message)

        message = " 12 [bold]a[/x] :smile:" * 6
        self.assertRegex(on_a_terminal(80, work), rf"(?s){re.escape(message)}\r\n.*Training.*\[/red\]:smile:")

    def test_the_cursor_stays_visible_and_standard_output_stays_apart(self):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            shown = on_a_terminal(80, lambda: print("A result."))
        self.assertEqual(out.getvalue(), "A result.\n")
        self.assertLess(shown.index("\x1b[?25h"), shown.index(NOTE))

    def test_a_dumb_terminal_gets_no_control_codes(self):
        self.assertEqual(on_a_terminal(80, lambda: console.log.info("Hello."), TERM="dumb"), "Hello.\r\n")

    def test_elsewhere_a_plain_line_comes_every_ten_seconds_with_the_time_left(self):
        self.enter_context(mock.patch.dict(os.environ, FORCE_COLOR="1"))
        clock = self.enter_context(mock.patch.object(console, "time"))
        clock.monotonic.side_effect = [0, 5, 10, 15, 20]
        with contextlib.redirect_stderr(io.StringIO()) as shown, console.Progress("Work", 14, done=4) as bar:
            for done in range(5, 9):
                bar.update(done)
        self.assertEqual(shown.getvalue(), "Work: 6/14, 00:40 left\nWork: 8/14, 00:30 left\n")

    def test_the_logger_silences_it(self):
        self.addCleanup(console.log.setLevel, logging.INFO)
        console.log.setLevel(logging.WARNING)
        self.assertEqual(on_a_terminal(80), "")


if __name__ == "__main__":
    absltest.main()
