"""A drafter of your own: it guesses that the answer follows a text that you already have.

python examples/own_drafter.py CONFIG
"""

import sys
from collections.abc import Sequence

from foredraft import Draft, Engine, build

OLD_NOTICE = "The library closes at six on weekdays and at noon on Saturdays. It is closed on Sundays."


class FollowText:
    """Finds the latest tokens in the expected text, and proposes what comes after them there."""

    def __init__(self) -> None:
        self.expected_ids: list[int] = []

    def propose(self, token_ids: Sequence[int], max_tokens: int) -> Draft:
        for size in (3, 2, 1):
            tail = list(token_ids[-size:])
            for end in range(size, len(self.expected_ids)):
                if self.expected_ids[end - size : end] == tail:
                    return Draft(self.expected_ids[end : end + max_tokens])
        return Draft()


def main(config: str) -> None:
    question = f"Repeat this notice, with seven in place of six: {OLD_NOTICE}"
    drafter = FollowText()
    with Engine.load(build(config), drafter=drafter) as engine:
        drafter.expected_ids = engine.tokenizer.encode(OLD_NOTICE, add_special_tokens=False)
        fast = engine.chat(question, temperature=0, max_tokens=48)
        plain = engine.chat(question, temperature=0, max_tokens=48, speculate=False)
    print(fast.text)
    print(f"accepted {fast.usage.accepted_tokens} of {fast.usage.draft_tokens} draft tokens")
    print("same as plain decoding:", fast.token_ids == plain.token_ids)


if __name__ == "__main__":
    main(sys.argv[1])
