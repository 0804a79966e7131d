import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from veridical.metrics.parsing.responses import parse_choice, parse_distance

FOOT, INCH = 0.3048, 0.0254


@pytest.mark.parametrize(
    ("response", "metres"),
    [
        ("10.", 10),
        ("0.", 0),
        (" 2m", 2),
        ("about 2 m", 2),
        (".5 meters", 0.5),
        ("150 cm", 1.5),
        ("35 millimeters", 0.035),
        ("1,200 mm", 1.2),
        ("1 200 mm", 1.2),
        ("1,200.5 cm", 12.005),
        ("1,5 m", 1.5),
        ("0,125 m", 0.125),
        ("2.5e-1 m", 0.25),
        ("5'3\"", 5 * FOOT + 3 * INCH),
        ("5′ 3″", 5 * FOOT + 3 * INCH),
        ("5 feet, 3 inches apart", 5 * FOOT + 3 * INCH),
        ("5 ft 3", 5 * FOOT + 3 * INCH),
        ("6 in.", 6 * INCH),
        ("a 6-foot gap", 6 * FOOT),
        ("1 1/2 feet", 1.5 * FOOT),
        (r"It is $\frac{1}{2}$ meters.", 0.5),
        ("2½ yards", 7.5 * FOOT),
        ("1 m 20 cm", 1.2),
        ("Two meters.", 2),
        ("two", 2),
        ("twenty-five centimetres", 0.25),
        ("one hundred and fifty cm", 1.5),
        ("one point five metres", 1.5),
        ("half a meter", 0.5),
        ("two and a half meters", 2.5),
        ("about a meter and a half", 1.5),
        ("The red one is a meter from the blue one.", 1),
        ("2-3 m", 2.5),
        ("2–3 m", 2.5),
        ("two to three meters", 2.5),
        ("between 1 and 2 meters", 1.5),
        ("50 cm to 1 m", 0.75),
        ("2 ± 0.5 m", 2),
        ("1.5 meters (about 5 feet)", 1.5),
        ("**Distance:** 1.2 m", 1.2),
        ("<think>It could be 4 m or 9 m.</think> <answer> 2.31 </answer>", 2.31),
        ("<answer>40 cm</answer>", 0.4),
        (r"So $d \approx \boxed{1.8 \text{ m}}$", 1.8),
        ('{"distance": 1.25}', 1.25),
        ('```json\n{"regions": [0, 1], "distance": 80, "unit": "cm"}\n```', 0.8),
        ('{"distance_cm": 80, "confidence": 0.9}', 0.8),
        ('{"answer": "3 feet"}', 3 * FOOT),
        ('{"distance": {"value": 2, "unit": "m"}}', 2),
        ("The distance between Region[0] and Region[1] is 3.", 3),
        ("The distance between region 0 and region 1 is 16.00 meters.", 16),
        ("The distance between regions 0 and 1 is 2 m", 2),
        ("Region [0] at (120, 40) and Region [1] at (300, 80) are 0.7 m apart in 3D.", 0.7),
        ("The distance in centimeters is 45.", 0.45),
        ("The door is 2 m tall, and they are 180 pixels apart, so 1.1 m.", 1.1),
        ("1. A chair is 0.5 m.\n2. Three would fit.\nTherefore the distance is 1.5 m.", 1.5),
        ("Region[0] is 2 m from the camera and Region[1] 5 m from the camera: 3 m apart.", 3),
        ("The distance is 5 m - 2 m = 3 m.", 3),
        ("I can't be sure, but roughly 2 m.", 2),
    ],
)
def test_distance_is_parsed_to_metres(response, metres):
    assert parse_distance(response) == (pytest.approx(metres), None)


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ("", "no answer"),
        ("Region[0] is left of Region[1].", "no answer"),
        ("120 pixels", "no answer"),
        ("3 parsecs", "no answer"),
        ("The distance in pixels is 120.", "no answer"),
        ("4 m²", "no answer"),
        ('{"distance": null}', "no answer"),
        ("I'm sorry, I cannot tell how far Region[0] is from Region[1].", "refused"),
        ("It is not possible to say. Doors are usually 2 m.", "refused"),
        ("2 or 5 meters", "ambiguous"),
        ("It is 1 m. It is 4 m.", "ambiguous"),
        ("more than 3 m", "ambiguous"),
        ("-2 m", "ambiguous"),
        ("9" * 400, "ambiguous"),
        ("<think>About 3 m, or", "truncated"),
        ("<answer>3.", "truncated"),
    ],
)
def test_unparsable_distance_returns_nan_and_reason(response, reason):
    result = parse_distance(response)
    assert (math.isnan(result.metres), result.why) == (True, reason)


def test_truncated_response_is_parsed_only_if_answer_tag_is_closed():
    assert parse_distance("They are about 1", truncated=True).why == "truncated"
    assert parse_distance("<answer>1</answer> And so", truncated=True).metres == 1


@given(
    st.integers(1, 99_999), st.sampled_from(["{:,} mm", "{}mm", "<answer>{} millimetres</answer>"])
)
def test_formatted_distance_round_trips(millimetres, template):
    response = f"Region[0] and Region[1]: {template.format(millimetres)}"
    assert parse_distance(response).metres == pytest.approx(millimetres / 1000)


@given(
    st.lists(st.sampled_from([*"019 .,-/'\"{}[]<>m", "one ", "point ", "half ", "ft", "or", "to"]))
)
def test_arbitrary_tokens_do_not_raise(tokens):
    result = parse_distance("".join(tokens))
    assert (result.why is None) == (result.metres >= 0)
    assert parse_choice("".join(tokens)) is None


@pytest.mark.parametrize(
    ("response", "choice"),
    [
        ("A", "a"),
        ("b.", "b"),
        ("(B)", "b"),
        ("Answer: B", "b"),
        ("Point A.", "a"),
        ("Point B is closer to the camera than point A.", "b"),
        ("A is farther away than B.", "b"),
        ("B is not closer.", "a"),
        ("A chair is under B, which is near.", "b"),
        ("The blue ring is nearer.", "b"),
        ("A is on the wall and B on the table. The answer is B.", "b"),
        ('{"closer": "A"}', "a"),
        ("<think>A?</think><answer>B</answer>", "b"),
        ("A or B", None),
        ("I cannot tell whether A is closer.", None),
        ("A and B are equally far.", None),
        ("Yes.", None),
    ],
)
def test_choice_is_parsed(response, choice):
    assert parse_choice(response) == choice
