"""Text of our own that neither engine chose, on which a perplexity can be measured."""

from __future__ import annotations

from harness.core.case import Case, Turn

PASSAGES = {
    "bread": (
        "Why does bread rise?",
        "Yeast feeds on the sugars in flour and gives off carbon dioxide. In a batter the gas would escape, "
        "but kneading links the proteins of wheat into an elastic net that traps it in thousands of small "
        "bubbles. In the oven the bubbles swell once more before the heat kills the yeast, and the starch "
        "sets around them. That is why a loaf cut too early is gummy: its crumb has not finished firming.",
    ),
    "ferry": (
        "Begin a story that is set on a ferry.",
        "The last ferry left at ten past nine, and Marit caught it only because the ramp had jammed. She "
        "found a seat by the window, wrung out her scarf and counted her money twice. Across the aisle an "
        'old man was peeling an orange in one long strip. "You are going to the wedding," he said, without '
        "looking up. She had not known that there was one.",
    ),
    "median": (
        "Write a Python function that gives the median of a list.",
        'def median(values):\n    if not values:\n        raise ValueError("the list is empty")\n'
        "    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if len(ordered) % 2:\n"
        "        return ordered[middle]\n    return (ordered[middle - 1] + ordered[middle]) / 2\n\n"
        "Sorting makes a copy, so the caller's list keeps its order.",
    ),
    "tank": (
        "A tank of 360 litres fills at 15 litres a minute and leaks 3. When is it full?",
        "Each minute the tank gains 15 litres and loses 3, so the level rises by 12 litres a minute. "
        "Dividing 360 by 12 gives 30, so it is full after half an hour. In that time 450 litres have gone in "
        "and 90 have leaked out. Without the leak it would have taken 24 minutes, which is 6 fewer.",
    ),
    "lease": (
        "Write a short notice to the tenants of a building.",
        "The water will be turned off on Tuesday from eight until about noon, while a valve in the basement "
        "is replaced. Please fill a kettle beforehand, and do not run washing machines that morning. When "
        "the supply returns, let the cold tap run until it is clear. If you need help carrying water, leave "
        "a note for the caretaker by Monday evening.",
    ),
    "garten": (
        "Was ist im Herbst im Garten zu tun?",
        "Im Herbst werden die letzten Äpfel geerntet und kühl gelagert. Das Laub gehört vom Rasen herunter, "
        "darf aber unter den Hecken liegen bleiben, wo Igel den Winter verbringen. Wer im Frühling Tulpen "
        "sehen möchte, setzt jetzt die Zwiebeln.",
    ),
    "canals": (
        "Why did railways replace canals?",
        "A horse could pull thirty tons along a canal, but only at a walking pace, and ice or drought might "
        "close the route for weeks. Trains ran all year and climbed hills without locks. Many canal "
        "companies sold themselves to their rivals, who had little reason to keep the water deep. Heavy "
        "goods that were in no hurry, such as coal and clay, stayed on the boats longest.",
    ),
    "backup": (
        "How should I back up my photographs?",
        "Keep at least two copies besides the original, and store one of them somewhere else, since a fire "
        "or a thief takes everything on the same desk. A folder that syncs is not a backup, because it "
        "copies your mistakes too. Once or twice a year, restore a few files at random and open them. Most "
        "people learn that a backup is broken on the day that they need it.",
    ),
}


def passage_cases() -> list[Case]:
    return [
        Case(f"passage {name}", (Turn("user", question), Turn("assistant", answer)))
        for name, (question, answer) in PASSAGES.items()
    ]
