import contextlib
import io
import signal
import subprocess
import sys
import unittest

from servers import stop


def stopped(handler, seconds):
    """The exit status of a process that has this handler for SIGTERM, and what was said of it."""
    program = f"import signal, time; signal.signal(signal.SIGTERM, signal.{handler}); print(flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with contextlib.redirect_stderr(io.StringIO()) as said:
            stop(process, seconds)
    return process.returncode, said.getvalue()


class Stop(unittest.TestCase):
    def test_a_server_that_ends_when_asked_is_not_killed(self):
        self.assertEqual(stopped("SIG_DFL", 30), (-signal.SIGTERM, ""))

    def test_a_server_that_hangs_is_killed_with_a_warning(self):
        status, said = stopped("SIG_IGN", 0.1)
        self.assertEqual(status, -signal.SIGKILL)
        self.assertIn("killed", said)
