"""An opening in a room's front wall: its frame, its infill and the room behind it."""

from numpy.random import Generator

from veridical.data.synthetic import wall_fixtures
from veridical.data.synthetic.materials import Material
from veridical.data.synthetic.meshes import make_transform, make_xy_quad
from veridical.data.synthetic.rooms import FloorRect, Opening, RoomSpec, build_room
from veridical.data.synthetic.scene import Scene, SceneObject

WALL_THICKNESS = 0.12


def make_frame(opening: Opening, material: Material) -> SceneObject:
    """Make the frame around `opening`."""
    return SceneObject.create("frame", (material, wall_fixtures.make_border(*opening, 0.06, 0.025)))


def make_infill(opening: Opening, label: str, material: Material) -> SceneObject:
    """Make a quad that closes `opening`, flush with the wall."""
    return SceneObject.create(label, (material, [make_xy_quad(*opening, 0)]))


def build_adjacent_room(
    rng: Generator, spec: RoomSpec, opening: Opening, clearance: FloorRect, *, segments: int = 1
) -> Scene:
    """Build a room behind a centred `opening`. `clearance` is in the new room's coordinates."""
    room = build_room(
        rng, spec, clearance=[clearance], front=opening, brightness=0.7, segments=segments
    )
    reveal = SceneObject.create(
        "wall",
        (wall_fixtures.WHITE, wall_fixtures.make_border(*opening, 0.02, WALL_THICKNESS - 0.001)),
    )
    return (
        room.transform(make_transform(yaw=180))
        .merge(reveal)
        .transform(make_transform(z=-WALL_THICKNESS))
    )
