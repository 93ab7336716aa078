import pytest

from patchgym.rewards.answers import doubtful, unmatchable
from patchgym.rewards.built_in import accuracy


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("3 + 4 = 7", "7", 1),
        ("7 is wrong, it is 8", 7, 0),
        ("So 12.\n#### 1,200", "Twice 600.\n#### 1200", 1),
        ("The answer is $18.00, for 3 days.", 18, 1),
        (r"The answer is \boxed{-5}", "-5", 1),
        ("It is \N{MINUS SIGN}5", "5", 0),
        ("10-5", "-5", 0),
        ("<answer>.5</answer>", "1/2", 1),
        ("#### 3/4", 3, 0),
        ("#### 1 2 3 4", 3, 0),
        ("170", 17, 0),
        ("**Answer:** PARIS.", "Paris", 1),
        ("Paris or Rome", "Paris", 0),
        ("", "", 0),
        ("None", None, 0),
        (r"\boxed{\frac{1}{3}}", 1, 0),
        (r"So \boxed{\dfrac{2}{6}}. This answer is right.", "1/3", 1),
        (r"\boxed{\frac{\sqrt{8}}{2}}", r"We find $\boxed{\sqrt{2}}$.", 1),
        (r"\boxed{2\sqrt{3}}", 2, 0),
        (r"\boxed{2^{10}}", 2, 0),
        (r"\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
        (r"\boxed{3x + 4y + 14 = 0}", "3x - y + 13 = 0", 0),
        (r"\boxed{(2, 1)}", "(1, 2)", 0),
        (r"\boxed{12{,}500}", 12500, 1),
        (r"\boxed{12{,}500}", 12, 0),
        (r"\boxed{18 \text{ dollars}}", 18, 1),
        (r"\boxed{25\%}", "25%", 1),
        (r"\boxed{2 \times 10^{-8}}", "1E-08", 0),
        (r"\boxed{10^{-8}}", 1e-8, 1),
        (r"\boxed{3}, no: \boxed{4}", 3, 0),
        (r"\boxed{\text{Oslo}}", "oslo", 1),
        ("#### Step 2\nAdd them.\nThat makes 9", 2, 0),
        ("#### Step 2\nAdd them.\nThat makes 9", 9, 1),
        ("Add them.\n#### Step 2", 2, 0),
        ("#### 1. Add\nThat makes 9.", 9, 1),
        ("#### 9\nThat took 2 steps.", 9, 1),
        ("#### Answer\n9", 9, 1),
        ("#### 9 apples", 9, 1),
        ("**Final answer:**\n\n9\n\nI hope this answer is useful.", 9, 1),
        ("The answer is:\n\\[\n\\frac{3}{4}\n\\]", 0.75, 1),
        (r"The answer is $\frac{3}{4}$ of a cup.", 0.75, 1),
        (r"That leaves $\frac{3}{4}$.", 4, 0),
        ("The answer is 4 + 5 = 9.", 4, 0),
        ("The answer is 4 + 5 = 9.", 9, 1),
        ("The answer is 3 or 4", 3, 0),
        ("The answer is not 4", 4, 0),
        ("It costs $5 each, so she pays $20.", 20, 1),
        ("The answer is (C).", "C", 1),
        ("Answer: **C)** Oslo", "(C)", 1),
        ("The answer is (C) or (D)", "C", 0),
        ("The answer is a cat", "A", 0),
        ("The answer is Oslo. It lies on a fjord.", "Oslo", 1),
        ("2018", "2024-01-05", 0),
        ("0.75", "0,75", 1),
        ("75", "0,75", 0),
        ("1234.5", "1.234,5", 1),
        ("So it is -7.", "\N{MINUS SIGN}7", 1),
        ("So it is 1200.", "1.20E+03", 1),
        ("0.3", 0.1 + 0.2, 1),
        ("100000000000000001", 10**17, 0),
        ("7", ["7"], 1),
        pytest.param("answer: " * 1100 + "9" * 5000, 9, 0, id="runaway"),
    ],
)
def test_accuracy(text, answer, right):
    assert accuracy([text], [answer]) == [right]


@pytest.mark.full
def test_a_reply_that_sympy_cannot_finish_is_wrong_and_stops_nothing():
    assert accuracy([r"\boxed{9^{9^{9^{9^9}}}}", r"\boxed{3^2}"], [9, 9]) == [0, 1]


def test_cells_that_cannot_be_matched_or_are_in_doubt():
    assert all(map(unmatchable, [None, " ", [], "#DIV/0!", "#####", ["a", "b"], {"target": 1}]))
    assert all(map(doubtful, ["0,75", "We add them up. " * 20]))
    fine = [0, False, "1,200", "Oslo", r"\frac{1}{2}", [1, 2], "We add them up. " * 20 + "\n#### 4"]
    assert not any(unmatchable(cell) or doubtful(cell) for cell in fine)
