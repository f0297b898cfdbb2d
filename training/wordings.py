"""The prompts on which the sketch model is trained."""

import random

COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
SHAPES = ("square", "circle", "triangle")
PLACES = ("left", "right", "top", "bottom", "center")

OTHER_NAMES = {
    "purple": ("violet",),
    "square": ("box", "block"),
    "circle": ("disc", "dot", "ball", "disk"),
    "center": ("centre", "middle"),
}
SIDES = {
    "left": ("left-hand side", "far left", "left half", "left edge", "left side"),
    "right": ("right-hand side", "far right", "right half", "right edge", "right side"),
    "top": ("upper part", "very top", "upper half", "top edge", "top side"),
    "bottom": ("lower part", "very bottom", "lower half", "bottom edge", "bottom side"),
    "center": ("very center", "exact middle", "central area", "middle part"),
}
BARE_PLACES = {
    "top": ("up top", "above", "high up"),
    "bottom": ("down low", "below"),
    "center": ("centered", "centred"),
}

# c: colour, s: shape, p: a phrase for the place, w: the place alone, a: an article with any adjective
FORMS = (
    "{a} {c} {s} {p}",
    "{a} {c} {s} {p}",
    "{a} {c} {s}, {p}",
    "{p}, {a} {c} {s}",
    "{p} {a} {c} {s}",
    "{p} there is {a} {c} {s}",
    "{a} {s} {p}, {c}",
    "{a} {s} {p} in {c}",
    "{a} {s} in {c} {p}",
    "{a} {s} that is {c}, {p}",
    "{a} {s}, colored {c}, placed {p}",
    "{a} {s} {p}, painted {c}",
    "{a} {c}-colored {s} located {p}",
    "{a} {s} filled with {c}, positioned {p}",
    "{p}: {a} {s} of {c} colour",
    "in {c}, {a} {s} {p}",
    "in {c}, {p}, {a} {s}",
    "the {s} is {c} and it is {p}",
    "the {s} is {p}. It is {c}",
    "something {c} {p}, shaped like a {s}",
    "{a} {c} shape {p}. The shape is a {s}",
    "{a} {c} {s} that sits {p}",
    "{a} {s} {p} and make it {c}",
    "use {c} for {a} {s} {p}",
    "shape: {s}, color: {c}, position: {w}",
    "place = {w}; colour = {c}; form = {s}",
)
OPENINGS = (
    "draw", "please draw", "paint", "sketch", "make", "create", "generate", "render", "show me", "give me", "put",
    "I want", "I would like", "can you draw", "could you make", "a picture of", "an image of",
    "a simple drawing of", "an icon with", "here is", "imagine", "let's have", "on a white background,",
    "on a blank page,", "hello! I need", "for my slides, produce", "minimalist art:", "a photo of",
)  # fmt: skip
CLOSINGS = (
    ".", ".", "!", "?", ", please", ", thanks", " on white", " on a white background", " and nothing else",
    ", flat style", ". Keep it simple.", ", high quality", " for me", ". Thank you very much!",
    ", with the rest left blank", ", right now",
)  # fmt: skip
ARTICLES = (
    "a", "a", "a", "a", "one", "the", "a single", "a solid", "a filled", "a small", "a big", "a plain", "a nice",
    "just a", "a bright", "",
)  # fmt: skip
FRAMES = ["", "", "", "", "", " of the picture", " of the image", " of the canvas", " of the frame", " of the page"]
PREPOSITIONS = ("on the", "at the", "in the", "to the", "near the", "towards the", "at", "on")
SEPARATORS = (" ", ", ", " - ", "/", "; ")  # in a prompt that only lists its three words
FILLER_COUNTS = (0, 0, 0, 1, 2, 3, 6, 12)


def wording(rng: random.Random, colour: str | None, shape: str | None, place: str | None, fillers: list[str]) -> str:
    """Returns a prompt that names what is not None. Words from `fillers` teach the model to ignore unknown ones."""
    colour_name = _name(rng, colour) if colour else ""
    shape_name = _name(rng, shape) if shape else "shape"
    place_name = _name(rng, place) if place else ""
    place_phrase = _place_phrase(rng, place, place_name) if place else ""
    if rng.random() < 0.12:
        separator = rng.choice(SEPARATORS)
        text = separator.join(rng.sample([colour_name, shape_name, place_name], 3))
    else:
        form = rng.choice(FORMS if colour and place else FORMS[:5])  # the first five may lack a colour or a place
        text = form.format(a=rng.choice(ARTICLES), c=colour_name, s=shape_name, p=place_phrase, w=place_name)
    if rng.random() < 0.5:
        text = f"{rng.choice(OPENINGS)} {text}"
    words = text.split()
    for _ in range(rng.choice(FILLER_COUNTS)):
        words.insert(rng.randint(0, len(words)), rng.choice(fillers))
    text = " ".join(words)
    if rng.random() < 0.5:
        text += rng.choice(CLOSINGS)
    capitalized = text[:1].upper() + text[1:]
    return rng.choices((text, capitalized, text.title(), text.upper()), weights=(60, 28, 6, 6))[0]


def _name(rng: random.Random, word: str) -> str:
    if word in OTHER_NAMES and rng.random() < 0.3:
        return rng.choice(OTHER_NAMES[word])
    return word


def _place_phrase(rng: random.Random, place: str, place_name: str) -> str:
    if place in BARE_PLACES and rng.random() < 0.1:
        return rng.choice(BARE_PLACES[place])
    where = rng.choice(SIDES[place]) if rng.random() < 0.3 else place_name
    return f"{rng.choice(PREPOSITIONS)} {where}{rng.choice(FRAMES)}"
