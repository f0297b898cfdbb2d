import subprocess
import sys

PROGRAM = """
import logging
from omni_backend.host import logs
logs.start("%(message)s")
for _ in range(3 * logs.MAX_LINES):
    logging.warning("a line of the log")
print("done", flush=True)
input()
logs.flush()
logging.warning("the last")
"""


def test_a_log_that_nobody_reads_blocks_nobody_and_says_later_what_it_dropped():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PROGRAM], text=True, **pipes) as process:
        assert process.stdout.readline() == "done\n"
        *lines, last = process.communicate("\n", 30)[1].splitlines()
    assert (sum(int(line.split()[0]) if "dropped" in line else 1 for line in lines), last) == (30_000, "the last")
    assert len(lines) < 30_000
