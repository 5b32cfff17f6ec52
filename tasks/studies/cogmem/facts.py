"""The material of the memory benchmark's cases, written by a language model for this project."""


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


NAMES = _words("Amara Boris Chloe Dmitri Elif Farid Greta Hiro Ines Jonas Keiko Luca Mirela Nikhil Olga Pablo")

# Things of which a person has only one, so that two values contradict each other.
FACTS = (
    ("city of birth", _words("Lisbon Nairobi Oslo Quito Seoul Toronto Vienna Perth Dublin Hanoi")),
    ("favourite colour", _words("purple yellow green crimson silver turquoise brown pink beige indigo")),
    ("favourite fruit", _words("mango cherry peach papaya plum kiwi apricot banana melon pear")),
    ("only pet's name", _words("Biscuit Pepper Waffles Ziggy Mochi Rusty Noodle Pickle Comet Maple")),
    ("month of birth", _words("January February April June July August September October November December")),
    ("native language", _words("Finnish Swahili Korean Tamil Hungarian Greek Turkish Dutch Thai Basque")),
    ("main instrument", _words("cello flute banjo trumpet harp oboe violin accordion clarinet tuba")),
    ("current profession", _words("dentist plumber pilot baker librarian surveyor nurse tailor chemist florist")),
    ("favourite sport", _words("rowing tennis fencing hockey archery cricket judo rugby skiing volleyball")),
    ("locker number", _words("118 247 305 472 539 664 781 826 903 950")),
    ("favourite tree", _words("birch cedar willow oak spruce elm poplar chestnut larch sycamore")),
    ("favourite bird", _words("heron puffin sparrow falcon pelican magpie flamingo wren toucan owl")),
)

_DAYS = _words("Monday Tuesday Wednesday Thursday Friday")
_NUMBERS = _words("14 27 38 46 59 63 72 85")

# A goal, the note that serves it, a note on the same topic that does not, and values for the first note.
GOALS = (
    (
        "cook a dinner that is safe for {name}",
        "{name} is allergic to {value}.",
        "{name} once watched a film about a dinner party.",
        _words("peanuts shellfish sesame eggs celery"),
    ),
    (
        "meet {name} at the station on time",
        "{name}'s train arrives at {value} in the evening.",
        "{name} thinks that the station has a handsome roof.",
        _words("five six seven eight nine"),
    ),
    (
        "buy running shoes that fit {name}",
        "{name} wears size {value}.",
        "{name} saw an advertisement for running shoes last year.",
        _words("37 39 41 43 45"),
    ),
    (
        "pick a day for a meeting with {name}",
        "{name} is free only on {value}.",
        "{name} found the last meeting rather long.",
        _DAYS,
    ),
    (
        "post a parcel to {name}",
        "{name} lives at {value} Harbour Road.",
        "{name} used to play with empty parcel boxes as a child.",
        _NUMBERS,
    ),
    (
        "get through {name}'s garden gate",
        "The keypad at {name}'s place opens with {value}.",
        "{name} painted the garden gate last spring.",
        _words("2741 8053 6619 3908 5172"),
    ),
    (
        "take the bus to {name}'s office",
        "Route {value} stops where {name} works.",
        "{name} keeps a toy bus in the office.",
        _NUMBERS,
    ),
    (
        "return {name}'s library book before it is late",
        "{name}'s loan runs out on {value}.",
        "{name} likes the cover of the library book.",
        _DAYS,
    ),
)

SMALL_TALK = (
    ("How many minutes are there in three hours?", "There are one hundred and eighty."),
    ("Why does ice float?", "It is less dense than liquid water."),
    ("Give me a synonym for quick.", "You could say swift."),
    ("Which planet is nearest to the sun?", "That is Mercury."),
    ("How do I get a crease out of a shirt?", "Dampen the cloth and press it with a warm iron."),
    ("What does a barometer measure?", "It measures air pressure."),
    ("How many sides does a hexagon have?", "It has six."),
    ("Any tip for sleeping better?", "Go to bed at the same time every night."),
    ("What makes bread rise?", "Yeast gives off gas, which the dough traps."),
    ("What is the opposite of scarce?", "The opposite is plentiful."),
    ("Why do we have tides?", "Mostly because the moon pulls on the oceans."),
    ("How should I store batteries?", "Keep them somewhere cool and dry."),
    ("What is a palindrome?", "It is a word that reads the same backwards."),
    ("Is sound faster in water or in air?", "It is much faster in water."),
)
