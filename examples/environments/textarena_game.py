"""TextArena's game of guessing a number, over several turns. A row is the seed of one game."""

import textarena

TURNS = 4


def load_training_dataset(name, **_):
    return [{"game": name, "seed": seed} for seed in range(256)]


def run_episode(example, client):
    game = textarena.make(example["game"])
    game.reset(num_players=1, seed=example["seed"])
    messages, seen = [], ""
    for _ in range(TURNS):
        _, history = game.get_observation()  # it repeats all that went before
        messages.append({"role": "user", "content": history.removeprefix(seen).strip()})
        reply = client.chat.completions.create(model="any", messages=messages).choices[0].message
        messages, seen = [*messages, reply], history
        if game.step(reply.content)[0]:
            return game.close()[0][0]
    return 0.0
