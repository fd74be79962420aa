"""Collecting every rank's warnings on rank 0, which alone writes the run's events."""

from collections import defaultdict

from detlab.distributed import DistributedContext


class WarningCollector:
    def __init__(self, dist_context: DistributedContext, pending: list[str]) -> None:
        """`pending` is this rank's queue of messages. Any thread may append to it."""
        self.dist_context, self.pending = dist_context, pending
        self.reported: set[str] = set()

    def add_message(self, message: str) -> None:
        self.pending.append(message)

    def gather_messages(self) -> list[str]:
        """Return all ranks' unreported messages on rank 0, and an empty list elsewhere. This is a collective."""
        local_messages = {self.pending.pop(0): None for _ in range(len(self.pending))}
        ranks_by_message = defaultdict(list)
        for rank, messages in enumerate(self.dist_context.gather(list(local_messages))):
            for message in messages:
                if message not in self.reported:
                    ranks_by_message[message].append(rank)
        self.reported.update(ranks_by_message)
        return [self._add_rank_prefix(message, ranks) for message, ranks in ranks_by_message.items()]

    def _add_rank_prefix(self, message: str, ranks: list[int]) -> str:
        if len(ranks) == self.dist_context.rank_info.world_size:
            return message
        return f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: {message}"
