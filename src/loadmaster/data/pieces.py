"""Tokenizing contexts piece by piece, so that what they share is tokenized once."""

from collections.abc import Iterable
from typing import Any

_CUT = "\ud802"  # Half of a surrogate pair, which a user's text cannot hold.
_ANCHORS = ("\n", "a", "0", ".", "\N{SNOWMAN}")


class PieceTokenizer:
    """A tokenizer that caches pieces of text. Added tokens are found first, and nothing merges across one, so the ids
    of a text that is cut before such tokens are those of its pieces.
    """

    def __init__(self, tokenizer: Any, samples: str = "") -> None:
        """Find the added tokens to cut at. `samples` has those that are worth it."""
        self._tokenizer = tokenizer
        self._markers = _safe_markers(tokenizer, samples) if tokenizer.is_fast else []
        self._ids: dict[str, list[int]] = {}

    def split(self, text: str) -> list[str]:
        for marker, cut in self._markers:
            text = text.replace(marker, cut)
        return text.split(_CUT)

    def precompute(self, pieces: Iterable[str]) -> None:
        """Tokenize in one call the pieces that are not cached."""
        if not (new := list(set(pieces).difference(self._ids))):
            return
        if self._tokenizer.is_fast:
            backend = self._tokenizer.backend_tokenizer
            backend.no_truncation()
            backend.no_padding()
            ids = [each.ids for each in backend.encode_batch_fast(new, add_special_tokens=False)]
        else:
            ids = self._tokenizer(new, add_special_tokens=False, verbose=False)["input_ids"]
        self._ids.update(zip(new, ids, strict=True))

    def precompute_continuations(self, pairs: list[tuple[str, str]]) -> None:
        """Tokenize in few calls what `after` will need for these arguments."""
        self.precompute([each for piece, text in pairs for each in (piece, piece + text)])
        ids = self._ids
        self.precompute(
            [_ANCHORS[0] + text for piece, text in pairs if ids[piece + text][: len(ids[piece])] != ids[piece]]
        )

    def clear_cache(self) -> None:
        self._ids.clear()

    def ids(self, pieces: list[str]) -> list[int]:
        ids: list[int] = []
        for piece in pieces:
            if piece not in self._ids:
                self.precompute(pieces)
            ids += self._ids[piece]
        return ids

    def after(self, piece: str, text: str) -> list[int]:
        """Return the ids with which a model would write `text` once it has been given those of `piece`.

        Where a token would span the two, `text` follows something else: alone, it might gain a leading space.
        """
        for before in (piece, *_ANCHORS):
            joined = before + text
            if before not in self._ids or joined not in self._ids:
                self.precompute([before, joined])
            given, both = self._ids[before], self._ids[joined]
            if both[: len(given)] == given:
                return both[len(given) :]
        return self.ids([text])


def _safe_markers(tokenizer: Any, samples: str) -> list[tuple[str, str]]:
    """Return the added tokens that are found wherever they stand, and take nothing from the text before them."""
    backend = tokenizer.backend_tokenizer
    added = list(backend.get_added_tokens_decoder().values())
    texts = [token.content for token in added]

    def is_safe(token: Any) -> bool:
        marker = token.content
        if token.lstrip or token.single_word or (token.normalized and backend.normalizer) or marker[0].isspace():
            return False
        starts = tuple(marker[:length] for length in range(1, len(marker)))
        return not any(each.endswith(starts) or (marker in each and each != marker) for each in texts)

    found = [token for token in added if token.content in samples and not backend.encode_special_tokens]
    return [(token.content, _CUT + token.content) for token in found if is_safe(token)]
