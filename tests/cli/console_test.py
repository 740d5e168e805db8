import contextlib
import io
import logging
import os
import pty
import termios
from unittest import mock

from absl.testing import absltest, parameterized

from mlm import console

NOTE = "loss 4.123 (baseline 6.145), 145,000 tokens/s"


def on_a_terminal(rows, columns):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (rows, columns))
    with os.fdopen(screen, "rb", buffering=0) as reader, os.fdopen(terminal, "w", encoding="utf-8") as writer:
        with contextlib.redirect_stderr(writer), console.Progress("Training", 20_000, unit="steps") as bar:
            bar.update(12_345, NOTE)
            console.log.info("A message.")  # The bar is drawn again below it.
        writer.close()
        shown = b""
        with contextlib.suppress(OSError):
            while block := os.read(reader.fileno(), 4096):
                shown += block
    return shown.decode()


class ProgressTest(parameterized.TestCase):
    @parameterized.parameters((24, 80), (0, 0))
    def test_the_figures_fit_a_usual_terminal_and_one_that_gives_no_size(self, rows, columns):
        self.assertRegex(on_a_terminal(rows, columns), r"A message\.\r\n\r+Training +62%\|.* left, loss")
        self.assertIn(NOTE, on_a_terminal(rows, columns))

    def test_a_wide_terminal_also_shows_the_count(self):
        self.assertIn(f"12,345/20,000 steps, {NOTE}", on_a_terminal(24, 120))

    def test_elsewhere_a_plain_line_comes_every_ten_seconds_with_the_time_left(self):
        clock = self.enter_context(mock.patch.object(console, "time"))
        clock.monotonic.side_effect = [0, 5, 10, 15, 20]
        with contextlib.redirect_stderr(io.StringIO()) as shown, console.Progress("Work", 14, done=4) as bar:
            for done in range(5, 9):
                bar.update(done)
        self.assertEqual(shown.getvalue(), "Work: 6/14, 00:40 left\nWork: 8/14, 00:30 left\n")

    def test_the_logger_silences_it(self):
        self.addCleanup(console.log.setLevel, logging.INFO)
        console.log.setLevel(logging.WARNING)
        self.assertEqual(on_a_terminal(24, 80), "")


if __name__ == "__main__":
    absltest.main()
