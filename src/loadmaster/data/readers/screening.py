"""Preference, thumbs and label data: refused by name, or with a named target reduced to what is good."""

import functools
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from loadmaster.config.errors import InputError, Log, listing
from loadmaster.config.job import Job
from loadmaster.data import columns
from loadmaster.data.media.attachments import is_media_column, kind_of_file
from loadmaster.data.readers.folders import SPLIT_WORDS
from loadmaster.data.readers.records import (
    Record,
    column_key,
    common_prefix_length,
    count_records,
    is_turn,
    leaf_name,
    nested_cells,
    words_of,
)
from loadmaster.data.schema.formats import flattened

# Columns that may hold a verdict on their row, and those in which "true" is the bad one.
_THUMBS = re.compile(
    r"kto_(tag|label)|((user|human)_)?(thumbs?(_?up)?|feedback|vote|verdict|preference|judge?ment)(_type|_value)?"
    r"|((is|was)_)?(chosen|preferred|accepted|approved|desirable|liked?|upvoted?|good|correct|helpful|safe|passed)"
    r"|success"
)
_THUMBS_DOWN = re.compile(r"((is|was)_)?(rejected|undesirable|disliked?|downvoted?|bad|incorrect|wrong|thumbs?_?down)")
# Columns whose words, but not whose numbers, may be a reviewer's verdict.
_STATUS = re.compile(
    r"((review|approval|moderation|annotation|verification|validation|quality|qa|qc)_)?"
    r"(status|state|decision|outcome|result)|review|approval"
)
_WEIGHT = re.compile(r"((sample|example|record|loss|train(ing)?)_)?weight")
_NO_WEIGHT = re.compile(r"0|false|-\d.*")
# Labels and scores that measure a fault, and those that say nothing of the response.
_FAULTS = re.compile(r"(\w+_)?(toxic\w*|harm(ful\w*)?|unsafe|hallucinat\w+|error|risk|spam)(_\w+)?")
_NO_VERDICTS = re.compile(
    r"(prompt|question|instruction|input|query|topic|category|domain|intent|sentiment|emotion|difficulty|complexity)_\w+"
)
_SUMMARIES = frozenset({"summary", "highlights", "title", "headline"})
# Columns that say which of two responses won, and the names of such responses.
_WINNERS = re.compile(
    r"winner\w*|choice|(overall_)?preference|preferred|chosen|best|(better|safer)_\w+|labels?|score_\w"
)
_RIVALS = re.compile(r"(response|answer|output|completion|conversation|summary|messages|human_ref)_?[ab012]")
# Yes and no are good or bad by their column's name. The other words are so in any column.
_YES = re.compile(r"true|t|1|yes|y|pos(itive)?|\+|wahr|vrai|verdadero")
_NO = re.compile(r"false|f|0|-1|no|n|neg(ative)?|-|falsch|faux|falso")
_GOOD = re.compile(
    r"good|(thumbs?_?)?up|up_?voted?|liked?|chosen|preferred|accept(ed|able)?|approved?|desirable|correct|helpful|safe"
    r"|relevant|useful|pass(ed)?|win|ok|👍.*"
)
_BAD = re.compile(
    r"(very_)?(bad|poor)|terrible|(thumbs?_?)?down|down_?voted?|disliked?|reject(ed)?|undesirable|incorrect|wrong"
    rf"|unhelpful|unsafe|harmful|toxic|irrelevant|hallucinat\w+|fail(ed)?|lose|no[tn]_({_GOOD.pattern})|👎.*"
    r"|failure|declined|denied|discarded"
)
_VERDICT = re.compile("|".join(each.pattern for each in (_YES, _NO, _GOOD, _BAD)))
_ONLY_VERDICTS = re.compile(r"chosen|rejected|thumbs?_?(up|down)|[👍👎].*")  # Whatever their column is called.
_SENTIMENT = re.compile(r"pos(itive)?|neg(ative)?")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_CODE = re.compile(rf"{_NUMBER.pattern}|[a-z]")
_TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_MAX_VERDICTS = 8  # A column with more values than this holds no verdicts.
_RANKING_SAMPLE = 2000

Read = Callable[[], Iterable[Record]]


@dataclass(frozen=True)
class _Rules:
    """What becomes of the records that have one set of columns."""

    thumbs: dict[str, frozenset[str]]  # For each column of verdicts, the values that mark a record as bad.
    weight: str | None
    divide: Callable[[Record], Record] | None


def screen(name: str, read: Read, job: Job, log: Log) -> Iterator[Record]:
    """Give the records that may be trained on. Each new set of columns is judged once, wherever it first stands."""
    screener, by_columns = _Screener(name, read, job, log), dict[tuple[str, ...], _Rules | None]()
    left_out, weighted = Counter[str](), Counter[str]()
    for record in read():
        opened = _with_nested_columns(record)
        if (names := tuple(opened.fields)) not in by_columns:
            by_columns[names] = screener.rules(record)
        if (rules := by_columns[names]) is None:
            yield record
            continue
        against = [column for column, bad in rules.thumbs.items() if _normalized(opened.get(column)) in bad]
        if rules.weight and (weight := _normalized(opened.get(rules.weight))) not in {"", "1", "true"}:
            if _NO_WEIGHT.fullmatch(weight):
                against.append(rules.weight)
            elif not against:
                weighted[rules.weight] += 1
        if against:
            left_out[against[0]] += 1
            continue
        read_here = {rules.weight, *rules.thumbs}
        kept = Record(record.where, {key: value for key, value in record.fields.items() if key not in read_here})
        yield rules.divide(kept) if rules.divide else kept
    for column, count in left_out.items():
        verb, them = ("is", "it") if count == 1 else ("are", "them")
        log(
            f"{count_records(count)} of {name} {verb} left out, since {column!r} marks {them} as not to be learnt. "
            "If it means something else, rename that column."
        )
    for column, count in weighted.items():
        log(f"in {count_records(count)} of {name}, {column!r} is neither 0 nor 1, and counts as 1.")


def _with_nested_columns(record: Record) -> Record:
    """Add the verdicts, weights and splits that stand inside a record's objects as columns."""
    if dict not in map(type, record.fields.values()):
        return record
    return Record(record.where, record.fields | nested_cells(record.fields, _may_judge))


@functools.lru_cache(maxsize=4096)
def _may_judge(name: str) -> bool:
    key = leaf_name(name)
    named = any(each.fullmatch(key) for each in (_THUMBS, _THUMBS_DOWN, _STATUS, _WEIGHT))
    return named or columns.is_split(key) or _is_grade(key) or _is_plain_label(key)


class _Screener:
    """Tells data that judges its texts from data that only carries metadata, by names and then by values."""

    def __init__(self, name: str, read: Read, job: Job, log: Log) -> None:
        self._name, self._read, self._job = name, read, job
        self._log = functools.cache(log)
        self._values = functools.cache(self._scan)
        self._ranks = functools.cache(self._ranks_responses)

    def rules(self, record: Record) -> _Rules | None:
        source, target = (_find(flattened(record), name) for name in (self._job.source_column, self._job.target_column))
        if (self._job.source_column and not source) or (self._job.target_column and not target):
            return None  # `recognise` or the format names the missing column.
        others = [name for name in record.fields if name not in {source, target}]
        self._refuse_late_split(record)
        self._refuse_comparisons(record, target)
        rejected = self._rejected_column(record)
        if rejected and not target:
            raise _preferences(record, rejected)
        usual = columns.response_column(record.fields)
        response = target or usual or _turns_column(record)
        prompt = source or (response and columns.prompt_column(record.fields, response))
        # Beside a lone text, a label is its class. Beside a response, it may be a verdict.
        answers = bool(response and (prompt or _turns_column(record) or columns.response_column([response])))
        if target and (columns.is_label(target) or (column_key(target) == "text" and not (source or usual == target))):
            answers = False
        if not (source or target or response):
            self._refuse_classes(record)
        texts = {response, rejected, *filter(columns.is_chosen, others if rejected else ())}  # Even if yes and no.
        beside = {name: record.fields[name] for name in others if name not in texts}
        opened = _with_nested_columns(Record(record.where, beside))
        thumbs = {name: bad for name in opened.fields if (bad := self._bad_values(opened, name, response, answers))}
        weights = (name for name in opened.fields if _WEIGHT.fullmatch(leaf_name(name)))
        weight = next(weights, None) if response or record.has("text") else None
        if prompt in {weight, *thumbs}:
            prompt = None
        if thumbs and not target:
            raise _thumbs_refusal(record, *next(iter(thumbs.items())), response)
        if response and not thumbs:
            self._check_grades(record, others, response, prompt, answers)
        divide = None
        if target and (columns.is_chosen(target) or columns.is_rejected(target)):
            rival = next(filter(columns.is_rejected if columns.is_chosen(target) else columns.is_chosen, others), None)
            divide = functools.partial(_split_preference, source=prompt, target=target, rival=rival, named=bool(source))
        return _Rules(thumbs, weight, divide) if thumbs or weight or divide else None

    def _scan(self, column: str) -> frozenset[str]:
        """Collect a column's values, and stop once there are too many for verdicts."""
        values: set[str] = set()
        for record in self._read():
            if value := _normalized(_with_nested_columns(record).get(column)):
                values.add(value)
                if len(values) > _MAX_VERDICTS:
                    break
        return frozenset(values)

    def _rejected_column(self, record: Record) -> str | None:
        """Find a column of rejected responses. One of true and false is a verdict, and one of numbers a count."""
        paired = any(map(columns.is_chosen, record.fields))
        for name in filter(columns.is_rejected, record.fields):
            values = self._values(name)
            texts = [value for value in values if not _NUMBER.fullmatch(value)]
            certain = len(words_of(name)) > 1 or (paired and bool(texts or column_key(name) == "rejected"))
            if values and (certain or not all(map(_VERDICT.fullmatch, texts))):
                return name
        return None

    def _refuse_late_split(self, record: Record) -> None:
        """Refuse held-out rows in a part that was not divided, since its first record has no column of splits."""
        for name in filter(columns.is_split, _with_nested_columns(record).fields):
            held_out = sorted(value for value in self._values(name) if SPLIT_WORDS.get(value, "train") != "train")
            if held_out and not _with_nested_columns(next(iter(self._read()))).has(name):
                raise InputError(
                    f"{record.where}: {name!r} marks some records as {listing(held_out)}, but the first has none.",
                    f"give every record a {name!r}, or put each split in a file of its own.",
                )

    def _refuse_comparisons(self, record: Record, target: str | None) -> None:
        rivals = [name for name in record.fields if _RIVALS.fullmatch(column_key(name))]
        winner = next((name for name in record.fields if _WINNERS.fullmatch(column_key(name))), None)
        if len(rivals) > 1 and winner and (target is None or target in rivals):
            raise InputError(
                f"{record.where}: this is preference data: {winner!r} says which of {listing(rivals)} is better, "
                "and training on either would teach the worse one too.",
                "copy each better response to a column named chosen, and give --target-column chosen.",
            )

    def _refuse_classes(self, record: Record) -> None:
        """Refuse texts with a label, where no column is a response."""
        if any(_is_media(name, value) for name, value in record.fields.items()) or record.has("input_ids"):
            return
        if isinstance(record.get("translation"), dict) or self._job.source_lang or self._job.target_lang:
            return  # A mined parallel corpus scores its pairs.
        content = columns.content_columns(record.fields)
        texts = [name for name in content if not columns.is_annotation(name) or columns.is_chosen(name)]
        labels = list(filter(columns.is_label, content))
        # A corpus has scores and topics among much else. Alone beside a text, or beside a pair, they are the point.
        if len(content) == 2:
            labels += filter(columns.is_score, content)
            labels += filter(columns.is_category, content if record.has("text") else content[1:])
        elif len(texts) == 2 and not record.has("text"):
            labels += [
                name for name in content if columns.is_score(name) and not columns.header_score(texts, self._job)
            ]
        if texts and (label := next((name for name in labels if self._values(name)), None)):
            raise _classes(record, label, texts)

    def _bad_values(self, record: Record, column: str, response: str | None, answers: bool) -> frozenset[str] | None:
        """Find the values by which a column marks its rows as bad. `answers` says that the rows have a response."""
        key = leaf_name(column)
        if answers and _STATUS.fullmatch(key) and column_key(response or "") not in _SUMMARIES:
            values = self._values(column)
            return frozenset(filter(_BAD.fullmatch, values)) if len(values) <= _MAX_VERDICTS else None
        name = key if "." in column else column
        scored = _is_grade(name) and key != "rank"  # The best rank may be 0 or 1.
        named = bool(_THUMBS.fullmatch(key) or _THUMBS_DOWN.fullmatch(key))
        named |= answers and (scored or _is_plain_label(name) or "hallucinat" in key)
        if not (named or (answers and _ONLY_VERDICTS.fullmatch(_normalized(record.get(column))))):
            return None
        values = self._values(column)
        if len(values) > _MAX_VERDICTS or not (named or all(map(_ONLY_VERDICTS.fullmatch, values))):
            return None
        if _is_plain_label(name) and column_key(response or "") in _SUMMARIES:  # Of the review that is summarised.
            values = frozenset(itertools.filterfalse(_SENTIMENT.fullmatch, values))
        yes, no = (_NO, _YES) if _THUMBS_DOWN.fullmatch(key) or _FAULTS.fullmatch(key) else (_YES, _NO)
        good = frozenset(value for value in values if yes.fullmatch(value) or _GOOD.fullmatch(value))
        bad = frozenset(value for value in values if no.fullmatch(value) or _BAD.fullmatch(value))
        # 0 beside 2 and F beside B are classes or grades, but 0 or "bad" beside "unsure" is still bad.
        if any(_CODE.fullmatch(value) for value in values - good - bad):
            bad = frozenset(value for value in bad if not _CODE.fullmatch(value))
        return bad if good or (named and not scored) else None

    def _check_grades(
        self, record: Record, others: list[str], response: str, prompt: str | None, answers: bool
    ) -> None:
        """Refuse responses of all grades, unless the user has named them as the target."""
        if not self._job.target_column and column_key(response) == "target" and self._values(response) == {"0", "1"}:
            raise _classes(record, response, [prompt] if prompt else others)
        for name in others:
            if _is_plain_label(name):
                values = self._values(name)
                graded = len(values) > 1 and (not answers or all(map(_NUMBER.fullmatch, values)))
            else:
                graded = answers and _is_grade(name) and self._ranks(name, prompt, response)
            if graded and not self._job.target_column:
                raise InputError(
                    f"{record.where}: this is scored data: {name!r} grades each {response!r}, "
                    "and the worst would be trained like the best.",
                    f"keep only the good records and remove {name!r}, "
                    f"or train on all of them with {_flags(target=response)}.",
                )
            if graded and not columns.is_label(response):
                self._log(f"every {response!r} of {self._name} is trained on, whatever its {name!r}.")

    def _ranks_responses(self, column: str, prompt: str | None, response: str) -> bool:
        """Say whether most prompts have several responses of different scores, as in a reward model's data."""
        groups: dict[int, dict[int, str]] = {}
        for record in itertools.islice(self._read(), _RANKING_SAMPLE):
            answer = record.get(response)
            names = (prompt or "", "input", "context", "system", *filter(is_media_column, record.fields))
            asked = repr(([record.get(name) for name in names], answer[:-1] if isinstance(answer, list) else None))
            groups.setdefault(hash(asked), {})[hash(repr(answer))] = _normalized(record.get(column))
        return 2 * sum(len(set(scores.values()) - {""}) > 1 for scores in groups.values()) >= len(groups)


def _find(record: Record, column: str | None) -> str | None:
    return next((name for name in record.fields if column and column_key(name) == column_key(column)), None)


def _is_plain_label(column: str) -> bool:
    """Distinguish `label` from a name that says what it classifies, such as `sentiment`, which is no verdict."""
    return columns.is_label(column) and "label" in column_key(column) and not _NO_VERDICTS.fullmatch(column_key(column))


def _is_grade(column: str) -> bool:
    return columns.is_score(column) and not _NO_VERDICTS.fullmatch(column_key(column))


def _turns_column(record: Record) -> str | None:
    lists = (name for name, value in record.fields.items() if isinstance(value, list) and any(map(is_turn, value)))
    return next(lists, None)


def _is_media(name: str, value: Any) -> bool:
    if isinstance(value, str) and value:
        return bool(kind_of_file(value)) or value.startswith("data:")
    return is_media_column(name) or isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)


def _normalized(value: Any) -> str:
    """Spell a cell as a word, so that false, "FALSE" and " False" are one value, as are 1 and "1.0". Empty is ""."""
    if value is None or value == [] or value != value:
        return ""
    return _as_word(str(value).strip()[:200].casefold())


@functools.lru_cache(maxsize=256)
def _as_word(text: str) -> str:
    return re.sub(r"^\+(?=\d)|(?<=\d)[.,]0+$", "", text) if _NUMBER.fullmatch(text) else re.sub(r"\b[ -]\b", "_", text)


def _flags(source: str | None = None, target: str | None = None) -> str:
    named = {"--source-column": source, "--target-column": target}
    return " ".join(f"{flag} {shlex.quote(name)}" for flag, name in named.items() if name)


def _preferences(record: Record, rejected: str) -> InputError:
    rest = [name for name in record.fields if name != rejected]
    good = next(filter(columns.is_chosen, rest), None) or columns.response_column(rest)
    fix = f"train on the good responses alone with {_flags(target=good or 'NAME')}"
    content = [name for name in columns.content_columns(rest) if not columns.is_annotation(name)]
    if good and content and isinstance(record.get(good), str) and not columns.prompt_column(rest, good):
        fix += ", and name their prompt with --source-column"
    elif good and not content and isinstance(record.get(good), str) and "chosen" not in words_of(good):
        fix += f", or teach the model to rewrite one as the other with {_flags(rejected, good)}"
    return InputError(
        f"{record.where}: this is preference data: {rejected!r} holds responses that the model should not learn, "
        "and there is no training on preferences yet.",
        f"{fix}.",
    )


def _thumbs_refusal(record: Record, column: str, bad: frozenset[str], response: str | None) -> InputError:
    texts = [name for name in columns.content_columns(record.fields) if name != column]
    if response is None and len(texts) == 2:
        flags = _flags(*texts)
    elif response and column_key(response) == "text":  # Named alone, it would be plain text.
        flags = _flags(columns.prompt_column(texts, response), response)
    else:
        flags = _flags(target=response or _find(record, "text") or (texts[0] if len(texts) == 1 else "NAME"))
    return InputError(
        f"{record.where}: this is thumbs data: {column!r} marks some records as bad "
        f"({listing(sorted(bad))}), and they would be trained like the good ones.",
        f"train on the good ones alone with {flags}. If {column!r} means something else, rename that column.",
    )


def _classes(record: Record, label: str, texts: list[str]) -> InputError:
    text = _find(record, "text") or (texts[0] if len(texts) == 1 else None)
    if text:
        fix = (
            f"teach the model to write the label with {_flags(text, label)}, "
            f"or train on the text alone with {_flags(target=text)}."
        )
    else:
        fix = f"join the texts in one column, and give it as --source-column with {_flags(target=label)}."
        if len(texts) == 2 and columns.is_score(label):
            fix = f"train on every pair, whatever its score, with {_flags(*texts)}. For the score, {fix}"
    return InputError(
        f"{record.where}: this is label data: {label!r} classifies or scores {listing([text] if text else texts)}, "
        "and there is no training of classifiers yet.",
        fix,
    )


def _split_preference(record: Record, source: str | None, target: str, rival: str | None, named: bool) -> Record:
    """Restate one side of a preference as the turns that both sides share, and those that are its own."""
    fields, prompt = dict(record.fields), record.get(source) if source else None
    if isinstance(prompt, dict) and isinstance(prompt.get("messages"), list):  # OpenAI's `input`.
        fields |= {name: value for name, value in prompt.items() if name != "messages"}
        prompt = prompt["messages"]
    turns, context = _conversation(prompt, fields[target])
    if not turns:
        return record
    others, _ = _conversation(prompt, fields[rival] if rival else None)
    start = min(max(context, common_prefix_length(turns, others), 1), len(turns) - 1)
    column = source if source and (named or columns.prompt_column([source, "prompt"], target) == source) else "prompt"
    if source and (context or not prompt or _stands_in(prompt, turns)):
        del fields[source]
    elif source == column:
        fields[f"{source} (not in {target})"] = prompt  # So that the run names it as unused.
    return Record(record.where, fields | {column: turns[:start], target: turns[start:]})


def _conversation(prompt: Any, response: Any) -> tuple[list[Any], int]:
    """Join a prompt and a response as turns, and count those of the prompt. Two plain texts give none."""
    if isinstance(response, str):
        if isinstance(prompt, list):
            return ([*prompt, {"role": "assistant", "content": response}] if response.strip() else []), len(prompt)
        opens_response = isinstance(prompt, str) and prompt.rstrip().endswith("Assistant:")
        if opens_response and (turns := _transcript(prompt + response)):
            return turns, len(turns) - 1
        return _transcript(response), 0
    turns = [response] if isinstance(response, dict) else response
    if not (isinstance(turns, list) and turns and all(map(is_turn, turns))):
        return [], 0
    if isinstance(prompt, list):
        return turns if turns[: len(prompt)] == prompt else prompt + turns, len(prompt)
    if columns.opens_conversation(turns) or not prompt:
        return turns, 0
    return [{"role": "user", "content": prompt}, *turns], 1


def _transcript(text: str) -> list[Any]:
    """Read the `Human:` and `Assistant:` turns of hh-rlhf."""
    before, *pieces = _TRANSCRIPT_TURN.split(text)
    if before or pieces[:1] != ["Human"] or "Assistant" not in pieces[::2]:
        return []
    roles = ("user" if speaker == "Human" else "assistant" for speaker in pieces[::2])
    return [{"role": role, "content": said.strip()} for role, said in zip(roles, pieces[1::2], strict=True)]


def _stands_in(prompt: Any, turns: list[Any]) -> bool:
    return any(str(prompt).strip() in str(turn.get("content") or turn.get("value")) for turn in turns)
