"""Prints training rows for tools.py, put together from model-written phrases. Real requests teach more."""

import json
from random import Random

# With few values a model learns them by heart; many teach it to copy.
WORDS = [
    *("Harbour", "Winter", "Orchard", "Lantern", "Exile", "Meridian", "Thunder", "Solitude", "Compass", "Ember"),
    *("Labyrinth", "Voyage", "Citadel", "Nocturne", "Harvest", "Obsidian", "Reckoning", "Sparrow", "Tundra", "Atlas"),
    *("Inheritance", "Mirage", "Quarantine", "Sabotage", "Vertigo", "Wilderness", "Zenith", "Jubilee", "Kestrel"),
]
TITLES = ["{}", "{}", "The {}", "{} and {}", "The {} of {}", "A Long {}", "Beyond the {}"]
REQUESTS = {
    "find_book": ["Do you have {title}?", "Is {title} on the shelf?", "I'm looking for {title}.", "Find {title}."],
    "renew_loan": ["Renew {title} for {weeks} weeks.", "Can I keep {title} {weeks} more weeks?"],
    "opening_hours": ["When is the {branch} branch open?", "Hours at {branch}, please.", "Is {branch} open today?"],
}
RESULTS = {
    "find_book": (["copies"], "We have {copies} copies of {title}."),
    "renew_loan": (["renewed"], "{title} is yours for {weeks} more weeks."),
    "opening_hours": (["hours"], "The {branch} branch is open from {hours}."),
}
OPENINGS = ["", "", "", "Hi! ", "Hello. ", "One thing: ", "Good morning. "]
OTHER_REQUESTS = [
    *("Order a pizza.", "Call me a taxi.", "What's the weather?", "Tell me a joke.", "Play some jazz."),
    *("Reserve a hotel room", "How do I bake bread?", "Set an alarm for 7", "Who won the match?", "Send Ana an email"),
    *("Find me a plumber.", "Translate this into French", "What is 12 times 9?", "Buy two train tickets."),
]


def row(random: Random) -> list[dict]:
    opening = random.choice(OPENINGS)
    if random.random() < 0.2:
        request = opening + random.choice(OTHER_REQUESTS)
        return [{"role": "user", "content": request}, {"role": "assistant", "content": "I only help with the library."}]
    values = {
        "title": random.choice(TITLES).format(*random.sample(WORDS, 2)),
        "weeks": random.randint(2, 8),
        "branch": random.choice(["north", "south", "central"]),
        "copies": random.randint(2, 9),
        "renewed": True,
        "hours": f"{random.randint(8, 10)} to {random.randint(16, 20)}",
    }
    name = random.choice(list(REQUESTS))
    phrase, (returned, answer) = random.choice(REQUESTS[name]), RESULTS[name]
    arguments = {key: value for key, value in values.items() if f"{{{key}}}" in phrase}
    return [
        {"role": "user", "content": opening + phrase.format(**values)},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": name, "arguments": arguments}}]},
        {"role": "tool", "content": json.dumps({key: values[key] for key in returned})},
        {"role": "assistant", "content": answer.format(**values)},
    ]


if __name__ == "__main__":
    random = Random(0)
    for line in dict.fromkeys(json.dumps({"messages": row(random)}) for _ in range(170)):
        print(line)
