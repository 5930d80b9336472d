"""Write imzML 1.1.

pyimzML's writer (1.5.5) is not used: it has no pixel size and no 8-bit or 16-bit integers, fails on an empty spectrum,
generates a random UUID, and silently discards differing m/z values in continuous mode.
"""

import hashlib
import uuid
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from monai_ext.data.readers.spectra import imzml as terms
from monai_ext.data.readers.spectra.imzml_arrays import NUMBER_TYPES, UNCOMPRESSED, UUID_BYTES, ZLIB
from monai_ext.data.readers.spectra.imzml_index import EXTENT, INTENSITY_ARRAY, MZ_ARRAY, POSITIONS
from monai_ext.utils.errors import InputError
from monai_ext.utils.files import StrPath, atomic_write

__all__ = ["write_imzml"]

_EXTENT_NAMES = ("external offset", "external array length", "external encoded length")
_POSITION_NAMES = ("position x", "position y", "position z")
_MICROMETER = ' unitCvRef="UO" unitAccession="UO:0000017" unitName="micrometer"'
_HEADER_TEMPLATE = """<?xml version="1.0" encoding="UTF-8"?>
<mzML xmlns="http://psi.hupo.org/ms/mzml" version="1.1">
<cvList count="3">
<cv id="MS" fullName="PSI Mass Spectrometry Ontology" URI="http://purl.obolibrary.org/obo/ms.obo"/>
<cv id="UO" fullName="Unit Ontology" URI="http://purl.obolibrary.org/obo/uo.obo"/>
<cv id="IMS" fullName="Imaging MS Ontology" URI="https://raw.githubusercontent.com/imzML/imzML/master/imagingMS.obo"/>
</cvList>
<fileDescription><fileContent>
{representation}{content}</fileContent></fileDescription>
<referenceableParamGroupList count="3">
<referenceableParamGroup id="spectrum">
{representation}</referenceableParamGroup>
<referenceableParamGroup id="mzArray">
{mz}</referenceableParamGroup>
<referenceableParamGroup id="intensityArray">
{intensity}</referenceableParamGroup>
</referenceableParamGroupList>
<softwareList count="1"><software id="monai_ext" version="1"/></softwareList>
<scanSettingsList count="1"><scanSettings id="scan">
{settings}</scanSettings></scanSettingsList>
<instrumentConfigurationList count="1"><instrumentConfiguration id="instrument"/></instrumentConfigurationList>
<dataProcessingList count="1"><dataProcessing id="export">
<processingMethod order="1" softwareRef="monai_ext"/>
</dataProcessing></dataProcessingList>
<run id="run" defaultInstrumentConfigurationRef="instrument">
<spectrumList count="{count}" defaultDataProcessingRef="export">
"""
_SPECTRUM_TEMPLATE = """<spectrum id="spectrum={index}" index="{index}" defaultArrayLength="0">
<referenceableParamGroupRef ref="spectrum"/>
<scanList count="1"><scan>
{position}</scan></scanList>
<binaryDataArrayList count="2">
<binaryDataArray encodedLength="0"><referenceableParamGroupRef ref="mzArray"/>
{mz}<binary/></binaryDataArray>
<binaryDataArray encodedLength="0"><referenceableParamGroupRef ref="intensityArray"/>
{intensity}<binary/></binaryDataArray>
</binaryDataArrayList>
</spectrum>
"""


def write_imzml(
    path: StrPath,
    spectra: Iterable[tuple[np.ndarray, np.ndarray]],
    coordinates: np.ndarray | Sequence[Sequence[int]],
    continuous: bool = True,
    centroid: bool = False,
    compress: bool = False,
    dtypes: tuple[str, str] = ("float64", "float32"),
    pixel_size: float | None = None,
) -> None:
    """Write an ``.imzML`` and its ``.ibd``, one spectrum at a time. Identical input gives identical files.

    Args:
        path: the ``.imzML`` file.
        spectra: pairs of m/z values and intensities.
        coordinates: the 1-based x, y and optionally z of each spectrum.
        continuous: store the m/z values once. They must be equal in all spectra.
        centroid: declare the spectra as peak lists.
        compress: compress the arrays with zlib.
        dtypes: the signed integer or float dtypes of the m/z values and of the intensities.
        pixel_size: the pixel width and height in µm.
    """
    coordinates = np.asarray(coordinates)
    mz_dtype, intensity_dtype = (np.dtype(dtype).newbyteorder("<") for dtype in dtypes)
    representation = (terms.CENTROID, "centroid spectrum") if centroid else (terms.PROFILE, "profile spectrum")
    fields = {
        "representation": _format_term(*representation),
        "mz": _format_term(MZ_ARRAY, "m/z array") + _format_encoding(mz_dtype, compress),
        "intensity": _format_term(INTENSITY_ARRAY, "intensity array") + _format_encoding(intensity_dtype, compress),
    }
    extents: list[tuple[str, str]] = []
    with atomic_write(path) as xml, atomic_write(Path(path).with_suffix(".ibd")) as ibd, ibd.open("wb+") as file:
        digest, first_mz = hashlib.sha1(), np.empty(0)
        file.write(bytes(UUID_BYTES))

        def write_array(values: np.ndarray, dtype: np.dtype) -> str:
            content = np.asarray(values, dtype).tobytes()
            content = zlib.compress(content) if compress else content
            digest.update(content)
            return "".join(map(_format_term, EXTENT, _EXTENT_NAMES, (file.tell(), len(values), file.write(content))))

        for number, (mz, intensities) in enumerate(spectra, 1):
            first_mz = first_mz if extents else mz
            if len(mz) != len(intensities):
                raise InputError(
                    f"{path}: spectrum {number} has {len(mz)} m/z values but {len(intensities)} intensities"
                )
            if continuous and mz is not first_mz and not np.array_equal(mz, first_mz):
                raise InputError(f"{path}: spectra 1 and {number} have different m/z values; set continuous=False")
            mz_extent = extents[0][0] if continuous and extents else write_array(mz, mz_dtype)
            extents.append((mz_extent, write_array(intensities, intensity_dtype)))
        if not extents or coordinates.shape not in ((len(extents), 2), (len(extents), 3)):
            raise InputError(f"{path}: got {len(extents)} spectra, but coordinates of shape {coordinates.shape}")
        identifier = uuid.UUID(bytes=digest.digest()[:UUID_BYTES], version=4)
        file.seek(0)
        file.write(identifier.bytes)
        file.seek(0)
        content = _format_term(*((terms.CONTINUOUS, "continuous") if continuous else (terms.PROCESSED, "processed")))
        content += _format_term(terms.UUID, "universally unique identifier", f"{{{identifier}}}")
        content += _format_term("IMS:1000091", "ibd SHA-1", hashlib.file_digest(file, "sha1").hexdigest())
        settings = _format_scan_settings(coordinates, pixel_size)
        with xml.open("w", encoding="utf-8", newline="\n") as text:
            text.write(_HEADER_TEMPLATE.format(content=content, settings=settings, count=len(extents), **fields))
            for index, (position, extent) in enumerate(zip(coordinates.tolist(), extents, strict=True)):
                position_terms = "".join(map(_format_term, POSITIONS, _POSITION_NAMES, position))
                text.write(
                    _SPECTRUM_TEMPLATE.format(index=index, position=position_terms, mz=extent[0], intensity=extent[1])
                )
            text.write("</spectrumList>\n</run>\n</mzML>\n")


def _format_term(accession: str, name: str, value: object = "", unit: str = "") -> str:
    return f'<cvParam cvRef="{accession.split(":")[0]}" accession="{accession}" name="{name}" value="{value}"{unit}/>\n'


def _format_encoding(dtype: np.dtype, compress: bool) -> str:
    accession = next((accession for accession, code in NUMBER_TYPES.items() if np.dtype(code) == dtype), None)
    if accession is None:
        raise InputError(f"imzML does not support the dtype {dtype.name}")
    return (
        _format_term(accession, f"{8 * dtype.itemsize}-bit {'float' if dtype.kind == 'f' else 'integer'}")
        + _format_term(*((ZLIB, "zlib compression") if compress else (UNCOMPRESSED, "no compression")))
        + _format_term("IMS:1000101", "external data", "true")
    )


def _format_scan_settings(coordinates: np.ndarray, pixel_size: float | None) -> str:
    text = "".join(
        map(_format_term, terms.PIXEL_COUNTS, (f"max count of pixels {axis}" for axis in "xy"), coordinates.max(0))
    )
    for accession, name in zip(terms.PIXEL_SIZES, ("pixel size (x)", "pixel size y"), strict=True):
        text += _format_term(accession, name, pixel_size, _MICROMETER) if pixel_size else ""
    return text
