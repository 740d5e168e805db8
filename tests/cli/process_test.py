import contextlib
import os
import pty
import signal
import subprocess
import sys
import termios

from absl.testing import absltest

from tests import toy_run
from tests.offline import NO_NETWORK


class ProcessTest(absltest.TestCase):
    def test_on_a_terminal_a_bar_shows_the_figures_and_ctrl_c_saves_and_no_network_is_used(self):
        toy_run.unbroken()  # Fills the compilation cache.
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        termios.tcsetwinsize(terminal, (24, 80))
        workdir = toy_run.scratch()
        flags = toy_run.flags({"train.steps": 19_000, "checkpoint.every": None})
        with toy_run.process(*flags, f"--workdir={workdir}", before=NO_NETWORK, stderr=terminal) as run:
            os.close(terminal)
            shown, interrupted = b"", False
            with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
                while block := os.read(screen, 4096):
                    shown += block
                    if b"(baseline" in shown and not interrupted:
                        run.send_signal(signal.SIGINT)
                        interrupted = True
            self.assertEqual(run.wait(timeout=60), 130, shown)
            self.assertEqual(run.stdout.read(), "")
        self.assertRegex(
            shown.decode(),
            r"━.* Training: loss [\d.]+ \(baseline [\d.]+\), [\d,]+ tokens/s, \S+ left",
        )
        self.assertNotIn(b"Traceback", shown)
        self.assertIn(f"Saved step {toy_run.saved(workdir)[-1]:,} of".encode(), shown)

    def test_main_py_prints_what_the_terminal_cannot_encode(self):
        line = [sys.executable, "main.py", "fill", f"--model={toy_run.unbroken()[0]}", "é \udcff [MASK]"]
        ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
        result = subprocess.run(line, cwd=toy_run.ROOT, env=ascii_only, capture_output=True, text=True)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertIn("[MASK]", result.stdout)


if __name__ == "__main__":
    absltest.main()
