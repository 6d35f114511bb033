import json


class Outcomes:
    """A pytest plugin that writes JSON Lines, so that a run which is killed loses no traceback."""

    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.failed or report.when == "call":
            self._write(report, report.outcome, report.longreprtext)

    def pytest_collectreport(self, report):
        if not report.passed:
            why = report.longrepr[-1] if report.skipped else report.longreprtext.splitlines()[-1]
            self._write(report, "not collected", why)

    def _write(self, report, outcome, detail):
        with open(self.path, "a") as file:
            print(
                json.dumps({"test": report.nodeid, "outcome": outcome, "detail": detail}), file=file
            )
