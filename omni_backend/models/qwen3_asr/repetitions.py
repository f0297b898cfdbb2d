"""Removes the loops from a stream of generated tokens, as Qwen3-ASR's authors do from its finished text."""

MAX_PERIOD = 32  # the tokens of the longest phrase whose repetition is noticed
LOOP_COPIES = 20  # A phrase loops once it has this many copies in a row.
# A long phrase may reach the limit of tokens with fewer copies. It has looped if they have this many tokens by then.
LOOP_TOKENS = 128


class RepetitionFilter:
    """Keeps one copy of a phrase that loops. It holds back the tokens that may turn out to be a further copy."""

    def __init__(self) -> None:
        self.has_looped = False
        self._tokens: list[int] = []  # those since the last loop
        self._released = 0  # how many of them have been returned
        # By period: how many of the last tokens each equal the token that is one period earlier.
        self._matches = dict.fromkeys(range(1, MAX_PERIOD + 1), 0)
        self._loop: list[int] = []  # the phrase whose copies are being dropped
        self._partial_copy: list[int] = []  # the tokens of that phrase's next copy so far

    def push(self, token: int) -> list[int]:
        """Takes a token, and returns the tokens that are now certain to stay."""
        if self._loop:
            return self._continue_loop(token)
        self._tokens.append(token)
        for period, count in self._matches.items():
            is_repeated = len(self._tokens) > period and token == self._tokens[-1 - period]
            self._matches[period] = count + 1 if is_repeated else 0
        for period, count in self._matches.items():
            if period + count >= LOOP_COPIES * period:
                return self._begin_loop(period)
        return self._release(len(self._tokens) - max(self._matches.values()))

    def finish(self, cut_off: bool) -> list[int]:
        """Returns the tokens that were held back. Of a loop that the limit of tokens has `cut_off`, one copy stays."""
        if not cut_off:
            return self._partial_copy + self._release(len(self._tokens))
        for period, count in self._matches.items():
            if period + count >= LOOP_TOKENS:
                return self._begin_loop(period)
        return self._release(len(self._tokens))

    def _release(self, end: int) -> list[int]:
        fresh = self._tokens[self._released : end]
        self._released += len(fresh)
        return fresh

    def _begin_loop(self, period: int) -> list[int]:
        first_copy_end = len(self._tokens) - self._matches[period]
        fresh = self._release(first_copy_end)
        self.has_looped = True
        self._loop = self._tokens[first_copy_end - period : first_copy_end]
        self._partial_copy = self._loop[: self._matches[period] % period]
        self._tokens = []
        self._released = 0
        self._matches = dict.fromkeys(self._matches, 0)
        return fresh

    def _continue_loop(self, token: int) -> list[int]:
        self._partial_copy.append(token)
        if token == self._loop[len(self._partial_copy) - 1]:
            if len(self._partial_copy) == len(self._loop):
                self._partial_copy = []
            return []
        after_loop = self._partial_copy
        self._loop = []
        self._partial_copy = []
        return [kept for each in after_loop for kept in self.push(each)]
