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


def wording(rng: random.Random, colour: str | None, shape: str | None, place: str | None, noise: list[str]) -> str:
    """A prompt that names what is not None. Words from `noise` teach the model to pass over unknown ones."""

    def name(word: str) -> str:
        return rng.choice(OTHER_NAMES[word]) if word in OTHER_NAMES and rng.random() < 0.3 else word

    c, s, w = name(colour) if colour else "", name(shape) if shape else "shape", name(place) if place else ""
    phrase = ""
    if place in BARE_PLACES and rng.random() < 0.1:
        phrase = rng.choice(BARE_PLACES[place])
    elif place:
        where = rng.choice(SIDES[place]) if rng.random() < 0.3 else w
        preposition = rng.choice(("on the", "at the", "in the", "to the", "near the", "towards the", "at", "on"))
        phrase = f"{preposition} {where}{rng.choice(FRAMES)}"
    if rng.random() < 0.12:
        text = rng.choice((" ", ", ", " - ", "/", "; ")).join(rng.sample([c, s, w], 3))
    else:
        form = rng.choice(FORMS if colour and place else FORMS[:5])
        text = form.format(a=rng.choice(ARTICLES), c=c, s=s, p=phrase, w=w)
    words = (f"{rng.choice(OPENINGS)} {text}" if rng.random() < 0.5 else text).split()
    for _ in range(rng.choice((0, 0, 0, 1, 2, 3, 6, 12))):
        words.insert(rng.randint(0, len(words)), rng.choice(noise))
    text = " ".join(words) + (rng.choice(CLOSINGS) if rng.random() < 0.5 else "")
    return rng.choices((text, text[:1].upper() + text[1:], text.title(), text.upper()), (60, 28, 6, 6))[0]
