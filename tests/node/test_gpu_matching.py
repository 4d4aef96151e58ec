import pytest
from hypothesis import given, settings, strategies as st

from launcher.node.readings import Card, resolve_visible

CARDS = [
    Card(0, "GPU-aa11"),
    Card(1, "GPU-aa22"),
    Card(3, "MIG-cc11", parent_uuid="GPU-bb33", instance_path="MIG-GPU-bb33/1/0"),
    Card(3, "MIG-cc22", parent_uuid="GPU-bb33", instance_path="MIG-GPU-bb33/2/0"),
]
quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.mark.parametrize(
    ("text", "positions", "bad_entry"),
    [
        (None, [0, 1, 2, 3], None),
        ("", [], None),
        ("1, 0", [1, 0], None),
        ("2", [2], None),  # CUDA does not count the card that a cgroup forbids
        ("1gpu", [1], None),
        ("0,-1,1", [0], "-1"),
        ("0,7,1", [0], "7"),
        ("0,1,0", [], "0"),
        ("GPU-aa22,GPU-aa1", [1, 0], None),
        ("GPU-aa", [], "GPU-aa"),
        ("GPU-bb", [2], None),
        ("MIG-cc2", [3], None),
        ("MIG-cc", [], "MIG-cc"),
        ("MIG-GPU-bb33/2/0", [3], None),
        ("NoDevFiles", [], "NoDevFiles"),
    ],
)
def test_visible_devices_is_read_as_cuda_reads_it(text, positions, bad_entry):
    assert resolve_visible(text, CARDS) == ([CARDS[position] for position in positions], bad_entry)


@quick
@given(st.permutations(CARDS), st.integers(0, 4))
def test_uuids_name_their_cards_in_order_up_to_a_bad_entry(cards, cut):
    uuids = [card.uuid for card in cards]
    assert resolve_visible(",".join([*uuids[:cut], "x", *uuids[cut:]]), CARDS) == (cards[:cut], "x")


@quick
@given(st.lists(st.sampled_from(["0", "1", "2", "GPU-aa1", "MIG-cc1", "²"]) | st.text(), max_size=5))
def test_any_text_names_each_card_at_most_once(entries):
    cards, bad_entry = resolve_visible(text := ",".join(entries), CARDS)
    assert len(set(cards)) == len(cards)
    assert bad_entry in text.split(",") or len(cards) == (text.count(",") + 1 if text else 0)
