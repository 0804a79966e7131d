"""Results on human vision, from the opening table of "Human vs Machine 3D Vision".

Veridical measured none of these. The studies are those that the table cites.
"""

from veridical.results.visualizations import HumanBaseline


def _make_baseline(situation: str, people: str, studies: str, *findings: str) -> HumanBaseline:
    return HumanBaseline(situation=situation, people=people, studies=studies, findings=[*findings])


_UNCITED = "The paper's own remark. It cites no study."

SCALE = _make_baseline(
    "Size and distance from one image",
    "People go by familiar size and eye height, and underestimate distances past a few metres.",
    "Loomis, Da Silva, Fujita and Fukusima 1992; Cutting and Vishton 1995",
    "zoom_exponent",
)
LENGTHS = SCALE.model_copy(
    update={"situation": "Lengths from one photo", "findings": ["median_error"]}
)
LAYOUT = _make_baseline(
    "Which point is nearer",
    "People recover a picture's relief only up to a stretch and a shear in depth.",
    "Koenderink, van Doorn and Kappers 1992; Belhumeur, Kriegman and Yuille 1999; Koenderink, "
    "van Doorn, Kappers and Todd 2001",
    "pair_accuracy/normal",
    "pair_accuracy/textureless",
)
INVERSION = _make_baseline(
    "Upside down, grey or blurred",
    "People take light to come from above, so turning shading over turns its relief inside out.",
    "Ramachandran 1988",
    "accuracy_change",
)
GLANCE = _make_baseline(
    "A brief glance",
    "Under 200 ms is enough for a scene's gist, and for its rough depth and openness. A model has "
    "only the one glance.",
    "Thorpe, Fize and Marlot 1996; Greene and Oliva 2009",
    "pair_accuracy",
)
MIRRORS = _make_baseline(
    "Mirrors",
    "People know that a mirror is a surface, but misjudge what it will show.",
    "Bertamini, Spooner and Hecht 2003",
    "error_factor/mirror",
    "plane_error/mirror",
)
GLASS = _make_baseline(
    "Glass and screens",
    "People mostly cope. Active depth sensors do not.",
    _UNCITED,
    "error_factor/glass",
    "error_factor/screen",
)
PICTURES = _make_baseline(
    "A framed image on a wall",
    "People see a flat picture. In a real room, two eyes and motion help them, which no single "
    "image offers.",
    "On those cues, Cutting and Vishton 1995",
    "extra_deviation",
)
HOLLOW_FACE = _make_baseline(
    "A hollow face",
    "People are strongly fooled, and see it as convex.",
    "Gregory 1970; Hill and Bruce 1993",
    "fooled/hollow-mask",
)
AMES_ROOM = _make_baseline(
    "An Ames room",
    "People see a box, and those in it as giants or dwarfs.",
    "Ittelson 1952",
    "fooled/ames-room",
)
STREET_ART = _make_baseline(
    "Anamorphic painting",
    "People are fooled from the viewpoint that it was painted for.",
    _UNCITED,
    "fooled/anamorphic",
)
FAMILIAR_SIZE = _make_baseline(
    "Forced perspective",
    "People put a familiar thing where its size in the image says that it must be, most of all "
    "when its contact with the ground is hidden.",
    "Ittelson 1951",
    "fooled/forced-perspective",
)
