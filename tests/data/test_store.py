import csv

from tests.data.helpers import Prepared
from tests.support.tiny import sums, write_jsonl


def test_the_digest_follows_the_examples_and_not_the_file(tmp_path):
    def digest(rows, **options):
        return Prepared(write_jsonl(tmp_path / "d.jsonl", rows), tmp_path, **options).train.digest

    rows = sums(5)
    with (tmp_path / "d.csv").open("w") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert Prepared(tmp_path / "d.csv", tmp_path).train.digest == digest(rows)
    edited = [*rows[:4], rows[4] | {"answer": rows[4]["answer"].replace("it", "It")}]
    assert len({digest(rows), digest(rows[::-1]), digest(edited), digest(rows, eval_split=1)}) == 4
