"""Progress messages of a long fit."""

import logging
import time

LOG_INTERVAL_SECONDS = 10

log = logging.getLogger("wsl")


class ProgressLogger:
    """Logs at most one message per interval, so a fit shorter than that logs nothing."""

    def __init__(self) -> None:
        self.start_time = self.last_log_time = time.monotonic()

    def report_stage(self, description: str) -> None:
        now = time.monotonic()
        if now - self.last_log_time >= LOG_INTERVAL_SECONDS:
            self.last_log_time = now
            log.info("crossfit, after %.0f s: %s", now - self.start_time, description)
