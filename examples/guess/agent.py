"""A game of several turns: find a number from 1 to 9 in four guesses. Each turn earns a reward."""

import re

RULES = "Guess my number from 1 to 9. Reply with one digit only."


def run_episode(example, client):
    messages, rewards, low, high = [{"role": "user", "content": RULES}], [], 1, 9
    for _ in range(4):
        reply = client.chat.completions.create(model="any", messages=messages).choices[0].message
        guess = int(found[0]) if (found := re.search(r"\d+", reply.content)) else 0
        if guess == example["secret"]:
            return [*rewards, 1.0]
        rewards.append(0.0 if low <= guess <= high else -0.25)  # for ignoring the hints
        low, high = (
            (max(low, guess + 1), high)
            if guess < example["secret"]
            else (low, min(high, guess - 1))
        )
        messages += [reply, {"role": "user", "content": f"No. Guess from {low} to {high}."}]
    return rewards
