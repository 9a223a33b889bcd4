"""One attempt at a task: commands in one sandbox, and then the verifier in another."""

import contextlib
import json
import math
import re
import time

from opid import Step

from .sandbox import Sandbox, Stopped

SUBMIT = "submit"
MAX_REPORT = 8 * 2**20

# What the agent left in the verifier's places is removed, and its links that point there are noted.
BEFORE_TESTS = """rm -rf /tests /solution /logs/verifier; [ -d /logs -a ! -L /logs ] || rm -f /logs; dangling=()
while IFS= read -rd '' link; do [ -e "$link" ] || dangling+=("$link"); done < <(find / -xdev -type l -print0)"""
# A link that leads somewhere only now would pass off the expected answer as the agent's. Without a config file in
# /tests, pytest would look for one, and for plug-ins, in the folder above.
RUN_TESTS = """mkdir -p /logs/verifier; touch /logs/verifier/test-stdout.txt
(cd /tests; for link in "${dangling[@]}"; do [ ! -e "$link" ] || rm -f "$link"; done
ls -A | grep -qxE 'pytest.(ini|toml)|pyproject.toml|tox.ini|setup.cfg' || touch pytest.ini)
(cd "$PWD"; PYTHONNOUSERSITE=1 COLUMNS=300 exec bash /tests/test.sh) >/logs/verifier/test-stdout.txt 2>&1; kill -9 -1"""


def check_line(passed: bool, name: str, message: str = "") -> str:
    return " ".join((f"✓ {name}" if passed else f"✗ {name} - {message.strip() or 'failed'}").split())[:300]


def check_lines(report: str, output: str) -> list[str]:
    """Passed checks and then failed ones, from a CTRF report or else from the summary of `pytest -rA`."""
    found = re.findall(r"(?m)^(PASSED|FAILED|ERROR) (\S.*?)(?: - (.*))?$", output)
    checks = [(status == "PASSED", name, message) for status, name, message in found]
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        checks = [
            (test["status"] == "passed", test["name"], _message(test.get("trace") or "", test.get("message") or ""))
            for test in json.loads(report)["results"]["tests"]
            if test["status"] in ("passed", "failed")
        ]
    return [check_line(*check) for check in sorted(checks, key=lambda check: not check[0])]


def _message(trace: str, message: str) -> str:
    return " ".join(re.findall(r"(?m)^E +(.*)", trace)) or str(message)


def read_reward(as_json: str, as_text: str) -> float | None:
    """reward.txt holds a number, and reward.json has one under `reward` or as its only entry."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        rewards = {"reward": as_text} if as_text else json.loads(as_json)
        reward = float(next(iter(rewards.values())) if len(rewards) == 1 else rewards["reward"])
        return reward if math.isfinite(reward) else None
    return None


class TerminalEnv:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox, self.manifest, self.options = sandbox, sandbox.folder.manifest, sandbox.options
        self.log = ""  # the end of what the oracle and the verifier printed

    def reset(self) -> Step:
        self.seconds_left = self.manifest.agent.timeout_sec or math.inf  # commands count, and the model's time does not
        self.sandbox.begin()
        self.sandbox.enter(self.manifest.agent)
        return Step(f"You are in {self.sandbox.execute('pwd', 60)[1].strip()}.")

    def step(self, action: str) -> Step:
        if action.strip().lower() == SUBMIT:
            return self.finish()
        if not action.strip():
            return Step("No command was found in your reply, so nothing ran.")
        start = time.monotonic()
        try:
            status, output = self.sandbox.execute(action, min(self.options.command_timeout, self.seconds_left))
        except Stopped as error:
            return self._failure("command", error)
        self.seconds_left -= time.monotonic() - start
        if (cut := len(output) - (kept := self.options.shown_output)) > 0:
            output = f"{output[: kept // 2]}\n[{cut} characters left out]\n{output[kept // 2 + cut :]}"
        return Step(f"{output.rstrip()}\n[exit status {status}]".lstrip("\n"))

    def solve(self) -> Step:
        """After `reset`: run the task's oracle in the agent's place, and verify."""
        try:
            self.sandbox.upload(self.sandbox.folder.pack("solution"), "/solution")
            self.sandbox.enter(self.manifest.solution)
            _, output = self.sandbox.execute("bash /solution/solve.sh", self.manifest.agent.timeout_sec or 600)
            self.log = output[-2000:]
        except Stopped as error:
            return self._failure("oracle", error)
        return self.finish()

    def finish(self) -> Step:
        sandbox, verifier = self.sandbox, self.manifest.verifier
        try:
            sandbox.renew(verifier)
            sandbox.enter(verifier)
            sandbox.run(BEFORE_TESTS)
            sandbox.upload(sandbox.folder.pack("tests"), "/tests")
            sandbox.run(RUN_TESTS, min(verifier.timeout_sec or math.inf, self.options.verifier_timeout))
            as_json, as_text, report, output = (
                sandbox.run(f"tail -c {MAX_REPORT} /logs/verifier/{name} 2>/dev/null", limit=MAX_REPORT)[1]
                .decode(errors="replace")
                .strip()
                for name in ("reward.json", "reward.txt", "ctrf.json", "test-stdout.txt")
            )
        except Stopped as error:
            return self._failure("verifier", error)
        finally:
            sandbox.stop()
        self.log += output[-2000:]
        if (reward := read_reward(as_json, as_text)) is None:
            return self._failure("verifier", f"it wrote no reward, and ended with: {output[-200:]}")
        lines = check_lines(report, output)
        if not lines or (reward < 1 and lines[-1].startswith("✓")):
            lines.append(check_line(reward >= 1, "verifier", f"reward {reward:g}: {output[-200:]}"))
        return Step("\n".join(lines), reward=reward, score=reward, done=True, success=reward >= 1)

    def _failure(self, name: str, reason: object) -> Step:
        return Step(check_line(False, name, str(reason)), done=True)

    def close(self) -> None:
        self.sandbox.close()
