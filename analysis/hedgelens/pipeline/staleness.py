"""Which records are stale and why, found by walking declared inputs. Nothing is computed."""

from hedgelens.cache.stages import Input, Record, Stage, Status


class StalenessChecker:
    """Checks inputs against the cache as it is now. Create another after computing anything."""

    def __init__(self) -> None:
        self._statuses: dict[Record, Status] = {}
        self._blockers: dict[Input, str | None] = {}

    def get_status(self, record: Record) -> Status:
        """Return whether `record` is stale, why, and how long it took when last computed."""
        if record not in self._statuses:
            if blocker := self.find_blocker(record):
                status = Status(f"waits for {blocker}", record.get_previous_seconds())
            else:
                status = record.get_status()
            self._statuses[record] = status
        return self._statuses[record]

    def find_blocker(self, node: Input) -> str | None:
        """Return the name of what must be computed before the key of `node` is known, or None."""
        if node not in self._blockers:
            self._blockers[node] = self._search_inputs(node)
        return self._blockers[node]

    def estimate_seconds(self, record: Record) -> dict[str, float]:
        """Return the last compute time of a stale `record`, and of its missing arrays."""
        seconds = dict(self.get_status(record).seconds)
        for source in record.list_inputs():
            is_array = isinstance(source, Stage) and not source.is_committed
            if is_array and not self.find_blocker(source) and not source.list_missing_shards():
                for name in source.get_array_seconds():
                    seconds.pop(name, None)
        return seconds

    def _search_inputs(self, node: Input) -> str | None:
        for source in node.list_inputs():
            if blocker := self.find_blocker(source):
                return blocker
            if not (isinstance(source, Record) and source.is_committed):
                continue
            if self.get_status(source).stale_reason:
                return source.name
        return None
