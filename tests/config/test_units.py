import pytest
from hypothesis import given, strategies as st

from launcher.config.units import format_mib, format_minutes, format_slurm_time, parse_mib, parse_minutes
from launcher.errors import RequestError


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90m", 90), ("12h", 720), ("2d", 2880), ("1h30m", 90), ("1.5h", 90), ("1d 12H", 2160), ("45min", 45),
     ("12:00:00", 720), ("48:00:00", 2880), ("00:00:30", 1), ("2-12", 3600), ("1-00:30:00", 1470)],
)  # fmt: skip
def test_times_are_read_as_written(text, minutes):
    assert parse_minutes(text) == minutes


@pytest.mark.parametrize("text", ["24:00", "43200", "12", "0h", "-1h", "1w", "h", "", "1:75:00", "1,5h"])
def test_a_time_that_could_be_misread_is_refused(text):
    with pytest.raises(RequestError, match="90m"):
        parse_minutes(text)


@pytest.mark.parametrize(("text", "mib"), [("500M", 500), ("32G", 32768), ("1.5 GiB", 1536), ("1tb", 2**20)])
def test_memory_is_read_as_written(text, mib):
    assert parse_mib(text) == mib


@pytest.mark.parametrize("text", ["32", "0G", "G", "-1G", "lots", "1,5G"])
def test_memory_without_a_unit_or_size_is_refused(text):
    with pytest.raises(RequestError, match="32G"):
        parse_mib(text)


@given(st.integers(1, 10**6))
def test_what_is_formatted_reads_back(amount):
    assert parse_minutes(format_minutes(amount)) == parse_minutes(format_slurm_time(amount)) == amount
    assert parse_mib(format_mib(amount)) == amount
