import random
import unittest

import pytest
from _pytest._io.saferepr import saferepr

from patchgym.languages.runs import stable


class Located:
    def __init__(self, chance):
        self.address = 0x7F0000000000 + 16 * chance.getrandbits(36)

    def __repr__(self):
        return f"<shop.prices.Job object at {self.address:#x}>"


@pytest.mark.parametrize(
    "wrap", [lambda it: it, repr, lambda it: {"a": [(it,)]}, lambda it: [it] * 3]
)
def test_no_digit_of_an_address_survives_pytest_s_shortening(wrap):
    chance = random.Random(0)
    for size in range(8, 140):
        texts = {stable(saferepr(wrap(Located(chance)), size), "/work") for _ in range(8)}
        assert len(texts) == 1, texts


def test_unittest_s_diff_of_two_addresses_is_the_same_each_time():
    chance, texts = random.Random(0), set()
    for _ in range(20):
        with pytest.raises(AssertionError) as failure:
            unittest.TestCase().assertEqual(repr(Located(chance)), repr(Located(chance)))
        texts.add(stable(str(failure.value), "/work"))
    assert len(texts) == 1, texts


@pytest.mark.parametrize("text", ["assert 0x1f == 31", "'abc...def' == [1, ...12]", "- ab\n?  ^"])
def test_values_that_are_no_addresses_stay(text):
    assert stable(text, "/work") == text
