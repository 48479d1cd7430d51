"""The parts of a run's record: its bounds, its timing and its files."""

import asyncio
import itertools
import random
import sqlite3
from array import array
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pyarrow.parquet as pq
import pytest
import uvloop

from deployments.config import load
from deployments.router.fleet.pools import Pool
from deployments.router.history import load as series
from deployments.router.history import saver
from deployments.router.history.calls import CALLS, CallLog
from deployments.router.history.shelves import Shelves
from deployments.router.history.versions import VersionTable
from deployments.settings import resolve
from rollgraph import Group, Rollout, summarize
from rollgraph.protocol.history import RolloutsRequest
from rollgraph.protocol.summary import CallRecord
from rollgraph.timings import Moment, Timings
from weights.adapter import VersionKey
from weights.api import Origin
from weights.history.api import Batch, RecordedGroup, Row
from weights.history.database import HistoryDatabase
from weights.history.files import RolloutFiles
from weights.model.info import SetupError


def call(id, rollouts):
    moment = Moment("router", 1.0, 0, 0, 0)
    group = Group(
        index=0,
        prompt_token_ids=[1],
        rollouts=[Rollout()] * rollouts,
        policy="default",
        options={},
        logprobs_mode="raw",
        timings=Timings(began=moment, ended=moment),
    )
    return CallRecord(id, summarize([group]), [], [])


def test_a_flood_of_small_calls_leaves_the_steps_in_memory_and_on_disk(tmp_path):
    shelves, database = Shelves(), HistoryDatabase(tmp_path)
    calls = CallLog(shelves)
    calls.add(call("step", 128))
    for number in range(1000):
        calls.add(call(str(number), 1))
        if number % 300 == 0:
            database.write(*shelves.take_unsaved())
    database.write(*shelves.take_unsaved())
    assert shelves.take_unsaved() == ([], {})
    assert [one.summary.rollouts for one in calls.since(0)] == [128] + [1] * CALLS[0]

    restored = CallLog(shelves := Shelves())
    rows = database.read().rows
    shelves.restore(rows)
    assert len(rows) == 1 + CALLS[0] and restored.since(0) == calls.since(0)


def test_old_samples_grow_coarse_and_keep_every_token_and_every_gap(monkeypatch):
    monkeypatch.setattr(series, "FINE_SAMPLES", 10)
    load_series = series.LoadSeries(Shelves())
    seconds = [*range(300), *range(1000, 1300)]
    for count, now in enumerate(seconds):
        load_series.note(now * 1.001, 10 * count, queued=7 if now == 100 else 0, running=1)
    samples = load_series.since(0)
    assert len(samples) < 25 and samples[-2].seconds == pytest.approx(2, abs=0.01)
    assert sum(one.tokens for one in samples) == 10 * (len(seconds) - 2)
    assert max(one.queued for one in samples) == 7
    spaces = [b.at - a.at - a.seconds for a, b in itertools.pairwise(samples)]
    assert [round(space) for space in spaces if abs(space) > 1e-3] == [702]


def test_an_idle_time_of_any_length_is_one_sample():
    load_series = series.LoadSeries(Shelves())
    assert not any(load_series.note(now, 0, 0, 0) for now in range(5000))
    assert load_series.note(5000, 3, 0, 1)
    assert [(one.seconds, one.tokens) for one in load_series.since(0)] == [(4999, 0), (1, 3)]


def test_aborted_and_failed_rollouts_do_not_shorten_the_mean():
    table, key = VersionTable(Shelves()), VersionKey("default", 1)
    endings = {"stop": 4, "length": 8, "abort": 1, "deadline": 1, "error": 0}
    rollouts = [
        Rollout(token_ids=[1] * length, logprobs=[-1.0] * length, finish_reason=reason)
        for reason, length in endings.items()
    ]
    table.count(key, rollouts)
    table.announce({key: Origin(1.0, True, None)})  # The rollouts overtook this.
    [stats] = table.since(0)
    assert (stats.at, stats.kind, stats.mean_length, stats.mean_logprob) == (1, "full", 6, -1)
    assert (stats.rollouts, stats.cut_off, stats.aborted, stats.failed) == (5, 1, 2, 1)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "Serve's loop"])
def test_saves_come_at_once_and_then_at_a_pace_and_never_unasked(run):
    async def saves_after(asks):
        async def save():
            saves.append(None)
            return True

        saves, paced = [], saver.Saver(save, every_s=3600)
        task = asyncio.create_task(paced.run())
        for _ in range(asks):
            paced.soon()
            paced.within(60)
            for _ in range(20):
                await asyncio.sleep(0)
        task.cancel()
        return len(saves)

    assert [run(saves_after(asks)) for asks in (0, 2, 50)] == [0, 2, saver.BURST]


def test_a_pool_tells_when_it_asks_for_more_replicas(tmp_path):
    pools = [{"min_replicas": 1, "max_replicas": 4, "max_sequences": 10}]
    [settings] = resolve(load({"model": "any", "pools": pools}), tmp_path, False)
    observer = mock.Mock()

    async def wanted_under(*backlogs):
        pool = Pool(settings.pools[0], mock.Mock(), observer)
        with mock.patch.object(Pool, "_hold", mock.AsyncMock()):
            return [pool.ask_for(backlog) or pool.status()["wanted"] for backlog in backlogs]

    assert asyncio.run(wanted_under(5, 25, 25, 100, 0)) == [1, 3, 3, 4, 1]
    assert observer.pool_scaled.call_args_list == [mock.call("main", 3), mock.call("main", 4)]


def test_no_damage_to_the_database_raises(tmp_path):
    shelves, database, rng = Shelves(), HistoryDatabase(tmp_path), random.Random(0)
    calls = CallLog(shelves)
    for number in range(30):
        calls.add(call(str(number), 1))
    database.write(*shelves.take_unsaved())
    file = tmp_path / "history.sqlite"
    whole, faults = file.read_bytes(), 0
    for _ in range(100):
        data = bytearray(whole[: rng.choice([len(whole)] * 3 + [rng.randrange(len(whole))])])
        start = rng.choice([0, 3700, rng.randrange(len(data))])
        for _ in range(20):
            data[(start + rng.randrange(400)) % len(data)] = rng.randrange(256)
        file.write_bytes(data)
        stored = database.read()
        restored = CallLog(shelves := Shelves())
        shelves.restore(stored.rows)
        restored.since(0)
        faults += bool(stored.fault)
    assert 0 < faults < 100


def test_a_database_of_a_later_format_is_left_alone(tmp_path):
    with closing(sqlite3.connect(file := tmp_path / "history.sqlite")) as later:
        later.execute("PRAGMA user_version = 2")
    before, database = file.read_bytes(), HistoryDatabase(tmp_path)
    assert "has format 2" in database.read().fault
    assert "has format 2" in database.write([Row("a", "b", 0, b"")], {}).fault
    assert file.read_bytes() == before


def batch(version, tokens=1000, **values):
    rng = random.Random(version)
    shared = {"time": 0, "policy": "default", "call": "", "index": 0, "prompt": "", "options": "{}"}
    shared |= {"prompt_token_ids": array("i", [1]), "logprobs_mode": "raw"}
    rollout = {
        "version": version,
        "sample": 0,
        "token_ids": array("i", rng.choices(range(50_000), k=tokens)),
        "logprobs": array("f", [-rng.random() for _ in range(tokens)]),
        "weight_versions": [],
    }
    return Batch(version, [RecordedGroup(shared, [rollout | values])])


def recorded(files, versions):
    return [number for number in versions if files.read(RolloutsRequest("default", number)).total]


def test_the_oldest_files_go_to_keep_the_budget_across_restarts(tmp_path):
    (tmp_path / ".rollouts").mkdir()
    (notes := tmp_path / ".rollouts" / "0-notes.parquet").touch()
    for version in range(40):
        files = RolloutFiles(tmp_path)
        assert files.write(batch(version), 100_000) is None
        used = sum(file.stat().st_size for file in tmp_path.glob(".rollouts/*"))
        assert used <= 100_000
    kept = recorded(files, range(40))
    assert used > 70_000 and kept == list(range(kept[0], 40)) and notes.exists()
    assert "larger than" in files.write(batch(41, tokens=50_000), 100_000)
    assert recorded(files, range(42)) == kept


def test_recording_leaves_the_end_of_the_disk_to_the_versions(tmp_path):
    with mock.patch("shutil.disk_usage", return_value=SimpleNamespace(total=10**12, free=10**9)):
        assert RolloutFiles(tmp_path).write(batch(1), 10**9) == "the disk is nearly full"


def test_files_that_are_damaged_or_of_a_later_format_are_left_out(tmp_path):
    files = RolloutFiles(tmp_path)
    for version in range(4):
        files.write(batch(version, error="\ud800"), 10**9)
    torn, flipped, later, _ = sorted(tmp_path.glob(".rollouts/*"))
    torn.write_bytes(torn.read_bytes()[:2000])
    data = bytearray(flipped.read_bytes())
    data[4000] ^= 1
    flipped.write_bytes(data)
    table = pq.read_table(later)
    pq.write_table(table.replace_schema_metadata({"rollgraph.format": "2"}), later)
    assert recorded(files, range(4)) == [3]


def test_the_forms_of_record_rollouts():
    def parsed(value):
        return load({"model": "any", "models": ["other"], "record_rollouts": value})

    assert parsed(False).record_rollouts is None
    assert parsed(True).record_rollouts.share == 1
    assert parsed({"max_bytes": "2 GB"}).listed_configs()[0].record_rollouts.max_bytes == 2 * 10**9
    for wrong, cause in [(0.5, "a mapping"), ({"share": 2}, "share"), ({"max_bytes": 5}, "bytes")]:
        with pytest.raises(SetupError, match=f"record_rollouts.*{cause}"):
            parsed(wrong)
