"""Type at `eitri-runner run` through a pseudo-terminal.

Arguments: the runner, an artifact of tiny-hybrid, and one whose replies never end.
"""

import os
import pty
import re
import select
import signal
import sys
import time

CTRL_A, CTRL_C, CTRL_D, BACKSPACE, UP = "\x01", "\x03", "\x04", "\x7f", "\x1b[A"
PATIENCE_S = 120


class Terminal:
    def __init__(self, command: list[str], **variables: str) -> None:
        self.unread = ""
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            os.execve(command[0], command, {"TERM": "xterm", **variables})

    def type(self, keys: str) -> None:
        os.write(self.fd, keys.encode())

    def expect(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + PATIENCE_S
        while not (found := re.search(pattern, self.unread, re.DOTALL)):
            if time.monotonic() > deadline or not select.select([self.fd], [], [], PATIENCE_S)[0]:
                os.kill(self.pid, signal.SIGKILL)
                raise SystemExit(f"no {pattern!r} in {self.unread[-500:]!r}")
            self.unread += os.read(self.fd, 4096).decode(errors="replace")
        self.unread = self.unread[found.end() :]
        return found

    def turn(self) -> list[int]:
        """The tokens of the prompt and of the reply, once the next line is asked for."""
        return [int(count) for count in self.expect(r"prompt: (\d+) tokens.*?reply: (\d+) tokens.*?> ").groups()]

    def exit_code(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def main(runner: str, artifact: str, endless: str) -> None:
    assert "\x1b[" in Terminal([runner, "--help"]).expect(".*Examples")[0]
    assert "\x1b[" not in Terminal([runner, "--help"], NO_COLOR="1").expect(".*Examples")[0]

    chat = Terminal([runner, "run", artifact, "--reasoning", "off", "--max-tokens", "8"])
    chat.expect("> ")
    chat.type("forget this" + CTRL_C)
    chat.expect("\n.*> ")
    chat.type("the tests.!" + BACKSPACE + CTRL_A + "List \r")
    # "List the tests." makes the golden prompt of 17 tokens.
    assert chat.turn() == [17, 8]
    chat.type(UP + "\r")
    chat.expect("List the tests.")
    assert chat.turn()[0] > 17 + 8
    chat.type(CTRL_D)
    assert chat.exit_code() == 0

    chat = Terminal([runner, "run", endless, "--context", "262144"])
    chat.expect("> ")
    prompts = []
    for _ in range(2):
        chat.type("Go on.\r")
        chat.expect("\n.{100}")
        chat.type(CTRL_C)
        prompts.append(chat.turn()[0])
    assert prompts[1] > 2 * prompts[0] + 5, prompts
    chat.type(CTRL_D)
    assert chat.exit_code() == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
