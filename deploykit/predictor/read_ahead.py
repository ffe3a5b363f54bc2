"""Decodes frames in a thread of their own, while the model runs on the earlier ones."""

import threading
from collections import deque

from deploykit.predictor.sources import Frame, FrameSource

_BATCHES_AHEAD = 2  # One is enough to overlap with, and the second evens out the slow key frames.


class ReadAhead:
    """Holds the frames that have been decoded and not yet taken.

    The reading of a file waits while that store is full. A live source cannot wait, so its newest frame replaces the
    one before.
    """

    def __init__(self, source: FrameSource, batch_size: int) -> None:
        self._source = source
        self._batch_size = 1 if source.is_live else batch_size
        self._frames: deque[Frame] = deque()
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._has_ended = False
        self._error: Exception | None = None
        self.dropped = 0
        self._thread = threading.Thread(target=self._read, name="deploykit frames", daemon=True)

    def take(self) -> list[Frame]:
        """Waits for the next batch of frames, and returns it. At the end of the source, it is empty."""
        if self._thread.ident is None and not self._has_ended:
            self._thread.start()
        with self._changed:
            self._changed.wait_for(lambda: len(self._frames) >= self._batch_size or self._has_ended)
            batch = [self._frames.popleft() for _ in range(min(len(self._frames), self._batch_size))]
            self._changed.notify_all()
        if self._error and not batch:
            raise self._error
        return batch

    def _read(self) -> None:
        try:
            for frame in self._source.frames(self._stopped):
                self._store(frame)
                if self._stopped.is_set():
                    break
        except Exception as error:
            self._error = error
        finally:
            self._source.close()
            self._end()

    def _store(self, frame: Frame) -> None:
        with self._changed:
            if self._source.is_live:
                self.dropped += len(self._frames)
                self._frames.clear()
            self._changed.wait_for(lambda: len(self._frames) < _BATCHES_AHEAD * self._batch_size or self._has_ended)
            if not self._has_ended:
                self._frames.append(frame)
                self._changed.notify_all()

    def _end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def close(self) -> None:
        """Stops the reading, and frees the source. A stream that has gone silent first has to time out."""
        self._stopped.set()
        self._end()
        if self._thread.ident is None:
            self._source.close()
        elif self._thread is not threading.current_thread():  # The garbage collector can call this in any thread.
            self._thread.join()
        with self._changed:
            self._frames.clear()
