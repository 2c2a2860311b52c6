"""The daemon's second opinion. Whatever goes wrong with it, the alert goes out, and the status says so."""

import logging
import threading
import time
from concurrent.futures import Future, wait

from calibration.errors import LeafscoutError
from edge.scouting.finding import Finding
from edge.status import OpinionStatus
from engines.runtime.bundle import Bundle
from engines.runtime.detector import Detector
from engines.runtime.opinion import Opinion, SecondOpinion, require_classifier

log = logging.getLogger(__name__)


class Adviser:
    """One thread asks at a time. Any thread may ask how it is doing."""

    def __init__(self, bundle: Bundle, backend: str) -> None:
        self.bundle, self.backend = require_classifier(bundle), backend
        self.opinion: SecondOpinion | None = None
        self.problem: str | None = None
        self._given = self._missed = 0
        self._asked: Future[Opinion] | None = None

    def load(self) -> None:
        """The first call may take minutes. A failure is only noted: the detector can work alone."""
        if self.opinion is None and self.problem is None:
            try:
                self.opinion = SecondOpinion(Detector(self.bundle, backend=self.backend))
            except Exception as error:
                self._fault("does not load", error)

    @property
    def busy(self) -> bool:
        return self._asked is not None and not self._asked.done()

    def ask(self, finding: Finding, deadline_s: float) -> Opinion | None:
        """None if there is no answer by `deadline_s`, on the monotonic clock."""
        opinion = self._answer(self.opinion, finding, deadline_s) if self.opinion else None
        if opinion is None:
            self._missed += 1
        else:
            self._given, self.problem = self._given + 1, None
        return opinion

    def close(self) -> None:
        if self.opinion and not self.busy:
            self.opinion.classifier.close()

    def status(self) -> OpinionStatus:
        return OpinionStatus(
            model=self.bundle.model_id,
            description=self.opinion.classifier.description if self.opinion else None,
            given=self._given,
            missed=self._missed,
            problem=self.problem,
        )

    def _answer(self, opinion: SecondOpinion, finding: Finding, deadline_s: float) -> Opinion | None:
        def work(asked: Future[Opinion]) -> None:
            try:
                asked.set_result(opinion.on_box(finding.frame.image, finding.label, finding.xyxy))
            except Exception as error:
                asked.set_exception(error)

        if not self.busy and time.monotonic() < deadline_s:
            self._asked = asked = Future[Opinion]()
            # On a thread of its own, since a back end that hangs may do so in any call.
            threading.Thread(target=work, args=(asked,), name="opinion", daemon=True).start()
            if wait([asked], deadline_s - time.monotonic()).done:
                if (error := asked.exception()) is None:
                    return asked.result()
                self._fault("fails", error)
                return None
        self._fault("gives no answer in time", LeafscoutError("check the GPU, or use a smaller classifier"))
        return None

    def _fault(self, what: str, error: BaseException) -> None:
        known = isinstance(error, LeafscoutError)
        cause = str(error) if known else f"{type(error).__name__}: see the log"
        problem = f"the second opinion, {self.bundle.model_id}, {what}, so alerts go without one: {cause}"
        if problem != self.problem:
            log.warning("%s", problem if known else f"{problem} ({error})")
        self.problem = problem
