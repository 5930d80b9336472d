"""Parse the XML of an imzML file: its header terms, and the location of each spectrum in the ``.ibd``.

Expat parses the file, but a Python callback for every tag would dominate the time to open it. Writers generate all
spectra from one template, so a spectrum parsed by expat is compiled to a regular expression, which then matches the
spectra that differ only in attribute values. Any other spectrum is parsed by expat.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from xml.parsers import expat

import numpy as np

from monai_ext.utils.errors import InputError

MAX_SPECTRA = 2**24
MAX_BYTES_WITHOUT_SPECTRUM = 256 * 2**20
MAX_PATTERNS, MAX_PATTERN_BYTES = 8, 2**15
BLOCK_BYTES = 4 * 2**20
ABSENT = np.iinfo(np.int64).min

MZ_ARRAY, INTENSITY_ARRAY = "MS:1000514", "MS:1000515"
POSITIONS = ("IMS:1000050", "IMS:1000051", "IMS:1000052")
EXTENT = ("IMS:1000102", "IMS:1000103", "IMS:1000104")  # offset, length in values, length in bytes
_END = b"</spectrum>"
_ATTRIBUTE = re.compile(rb"""(?<=\s)([\w:.-]++)\s*+=\s*(["'])(.*?)\2""", re.DOTALL)
_FIXED_ATTRIBUTE = re.compile(rb"accession|ref|cvRef|name|unit\w+|xmlns.*")

# By accession: the attributes and the byte offset of the tag, which is None for a term from a group.
Terms = dict[str, tuple[dict[str, str], int | None]]


@dataclass
class ImzMLIndex:
    """The unvalidated content of the XML. A missing number is `ABSENT`.

    Attributes:
        header: the attributes of each term outside the spectra, by accession.
        accessions: the accessions of the header terms, and of the spectra's terms outside their arrays.
        count: the declared number of spectra.
        coordinates: (spectra, 3) x, y and z.
        extents: (spectra, 2, 3) `EXTENT` values of the m/z and intensity arrays.
        formats: the distinct pairs of term sets that describe a spectrum's two arrays.
        format_ids: (spectra,) indices into `formats`.
    """

    header: dict[str, dict[str, str]]
    accessions: set[str]
    count: str | None
    coordinates: np.ndarray
    extents: np.ndarray
    formats: list[tuple[frozenset[str], ...]]
    format_ids: np.ndarray


@dataclass
class _Spectrum:
    terms: Terms = field(default_factory=dict)
    arrays: list[Terms] = field(default_factory=list)


@dataclass
class _Pattern:
    expression: re.Pattern[bytes]
    row: list[int]  # the values of the template spectrum
    columns: list[int]  # the column of `row` that each group replaces


def read_index(path: Path) -> ImzMLIndex:
    """Parse the XML incrementally. Memory grows by only one row of integers per spectrum."""
    parser = _Parser(path)
    try:
        for block in _read_blocks(path):
            parser.parse_block(block)
        parser.expat.Parse(b"", True)
    except expat.ExpatError as error:
        location = f" after spectrum {parser.spectrum_count}" if parser.spectrum_count else ""
        raise InputError(f"{path}: file is truncated or not XML ({expat.ErrorString(error.code)}{location})") from error
    if not parser.tables:
        raise InputError(f"{path}: contains no spectra")
    rows = np.concatenate(parser.tables)
    header = {accession: attributes for accession, (attributes, _) in parser.header.items()}
    extents, accessions = rows[:, 3:9].reshape(-1, 2, 3), parser.accessions | set(header)
    return ImzMLIndex(header, accessions, parser.count, rows[:, :3], extents, list(parser.formats), rows[:, 9])


def _read_blocks(path: Path) -> Iterator[bytes]:
    """Yield the file in blocks, each ending at its last closing spectrum tag if it contains one."""
    with path.open("rb") as file:
        file.seek(len(BOM_UTF8) * (file.read(len(BOM_UTF8)) == BOM_UTF8))  # a BOM overrides the parser's encoding
        while block := file.read(BLOCK_BYTES):
            if (end := block.rfind(_END)) >= 0:
                file.seek(end + len(_END) - len(block), 1)
                block = block[: end + len(_END)]
            yield block


class _Parser:
    def __init__(self, path: Path) -> None:
        self.path = path
        # Only ASCII content is used, and vendors write Latin-1 into files declared as UTF-8.
        self.expat = expat.ParserCreate("ISO-8859-1")
        self.expat.StartElementHandler, self.expat.EndElementHandler = self._start_root, self._end_element
        self.expat.EntityDeclHandler = self.expat.AttlistDeclHandler = self._reject_declaration
        self.header: Terms = {}
        self.accessions: set[str] = set()
        self.count: str | None = None
        self.formats: dict[tuple[frozenset[str], ...], int] = {}
        self.tables: list[np.ndarray] = []
        self.spectrum_count = 0
        self._groups: dict[str, Terms] = {}
        self._terms = self.header  # the mapping that receives the next term
        self._spectrum: _Spectrum | None = None
        self._patterns: list[_Pattern] = []
        self._row: list[int] = []
        self._column_by_offset: dict[int | None, int] = {}
        self._parsed_bytes, self._last_spectrum_end = 0, -1  # offsets in the bytes passed to expat

    def parse_block(self, block: bytes) -> None:
        position, first_table = 0, len(self.tables)
        while position < len(block):
            is_between_spectra = self._last_spectrum_end == self._parsed_bytes
            if is_between_spectra and (end := self._match_patterns(block, position)) > position:
                position = end
                continue
            end = block.find(_END, position)
            segment = block[position : None if end < 0 else end + len(_END)]
            position, start, previous_count = position + len(segment), self._parsed_bytes, self.spectrum_count
            self._parsed_bytes += len(segment)
            self.expat.Parse(segment, False)
            if self._parsed_bytes - self._last_spectrum_end > MAX_BYTES_WITHOUT_SPECTRUM:
                raise InputError(f"{self.path}: has no spectrum within {MAX_BYTES_WITHOUT_SPECTRUM >> 20} MB of XML")
            if (
                is_between_spectra
                and self._last_spectrum_end == self._parsed_bytes
                and self.spectrum_count == previous_count + 1
            ):
                self._compile_pattern(segment, start)
        if self.spectrum_count > MAX_SPECTRA:
            raise InputError(f"{self.path}: exceeds the limit of {MAX_SPECTRA:,} spectra")
        if self.tables[first_table:]:
            self.tables[first_table:] = [np.concatenate(self.tables[first_table:])]

    def _match_patterns(self, block: bytes, position: int) -> int:
        """Parse consecutive spectra from `position` that match one pattern, and return the end position."""
        for pattern in self._patterns:
            matched_groups = []
            while match := pattern.expression.match(block, position):
                matched_groups.append(match.groups())
                position = match.end()
            if matched_groups:
                table = np.tile(np.array(pattern.row, np.int64), (len(matched_groups), 1))
                numbers = np.fromiter(map(int, chain.from_iterable(matched_groups)), np.int64)
                table[:, pattern.columns] = numbers.reshape(len(matched_groups), -1)
                self.tables.append(table)
                self.spectrum_count += len(matched_groups)
                break
        return position

    def _compile_pattern(self, segment: bytes, start: int) -> None:
        is_simple = re.match(rb"\s*<spectrum\s", segment) and not re.search(rb"<[!?]", segment)
        if not is_simple or len(self._patterns) == MAX_PATTERNS or len(segment) > MAX_PATTERN_BYTES:
            return
        parts, columns, position = [], [], 0
        for attribute in _ATTRIBUTE.finditer(segment):
            if _FIXED_ATTRIBUTE.fullmatch(attribute[1]):
                continue
            column = self._column_by_offset.get(start + segment.rfind(b"<", 0, attribute.start()))
            value = b"[^%s<&]*+" % attribute[2]
            if column is not None and attribute[1] == b"value":
                columns.append(column)
                value = rb"(-?\d{1,18})"
            parts += [re.escape(segment[position : attribute.start(3)]), value]
            position = attribute.end(3)
        self._patterns.append(_Pattern(re.compile(b"".join(parts) + re.escape(segment[position:])), self._row, columns))

    def _reject_declaration(self, *_: object) -> None:
        raise InputError(f"{self.path}: declares XML entities or attributes, which are not supported in imzML")

    def _start_root(self, name: str, _: dict[str, str]) -> None:
        if name.rpartition(":")[2] not in ("mzML", "indexedmzML"):
            raise InputError(f"{self.path}: not an imzML file: the root element is <{name[:40]}>")
        self.expat.StartElementHandler = self._start_element

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        name = name.rpartition(":")[2]
        if name == "cvParam":
            self._terms[attributes.get("accession", "").strip()] = attributes, self.expat.CurrentByteIndex
        elif name == "referenceableParamGroupRef":
            for accession, (shared, _) in self._groups.get(attributes.get("ref", ""), {}).items():
                self._terms.setdefault(accession, (shared, None))
        elif name == "binaryDataArray" and self._spectrum:
            self._terms = {}
            self._spectrum.arrays.append(self._terms)
        elif name == "spectrum":
            self._spectrum = _Spectrum()
            self._terms = self._spectrum.terms
        elif name == "referenceableParamGroup":
            self._terms = self._groups[attributes.get("id", "")] = {}
        elif name == "spectrumList":
            self.count = attributes.get("count")

    def _end_element(self, name: str) -> None:
        if name == "cvParam":
            return
        name = name.rpartition(":")[2]
        if name == "spectrum" and self._spectrum:
            self._add_spectrum(self._spectrum)
            self._spectrum, self._last_spectrum_end = None, self.expat.CurrentByteIndex + len(_END)
        if name in ("spectrum", "binaryDataArray", "referenceableParamGroup"):
            self._terms = self._spectrum.terms if self._spectrum else self.header

    def _add_spectrum(self, spectrum: _Spectrum) -> None:
        self.spectrum_count += 1
        self.accessions.update(spectrum.terms)
        arrays = self._select_arrays(spectrum.arrays)
        terms = [spectrum.terms.get(name) for name in POSITIONS] + [
            array.get(name) for array in arrays for name in EXTENT
        ]
        format_id = self.formats.setdefault(tuple(map(frozenset, arrays)), len(self.formats))
        self._row = [*(ABSENT if term is None else self._parse_integer(term[0]) for term in terms), format_id]
        self._column_by_offset = {term[1]: column for column, term in enumerate(terms) if term}
        self.tables.append(np.array([self._row], np.int64))

    def _select_arrays(self, arrays: list[Terms]) -> list[Terms]:
        """Return the m/z and intensity arrays. Other arrays, such as ion mobility, are ignored."""
        matches = [[array for array in arrays if accession in array] for accession in (MZ_ARRAY, INTENSITY_ARRAY)]
        if len(arrays) == 2:  # identifying one of two arrays identifies the other
            matches = [
                candidates or [array for array in arrays if array not in matches[1 - index]]
                for index, candidates in enumerate(matches)
            ]
        if any(len(candidates) != 1 for candidates in matches) or matches[0][0] is matches[1][0]:
            raise InputError(
                f"{self.path}: spectrum {self.spectrum_count} does not have one m/z and one intensity array"
            )
        return [candidates[0] for candidates in matches]

    def _parse_integer(self, attributes: dict[str, str]) -> int:
        text = attributes.get("value", "").strip()
        try:
            number = int(text) if text.lstrip("-").isdecimal() else float(text)  # R writes 1e+05
            if number == int(number) and abs(number) < 10**18:
                return int(number)
        except (ValueError, OverflowError):
            pass
        name = attributes.get("name", attributes["accession"])
        raise InputError(
            f"{self.path}: spectrum {self.spectrum_count} has {text[:40]!r} as its {name[:40]}; expected an integer"
        )
