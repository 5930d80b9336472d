import random
import re
from collections import defaultdict
from pathlib import Path

import pytest

from monai_ext.data import InputError, read_cases, split_cases
from monai_ext.data.datalist.patients import assign_patients, guess_patients
from tests.data.datalist.case_files import create_files

NAMES = [
    "ann",
    "bob",
    "cy",
    "dora",
    "emil",
    "fay",
    "gus",
    "hana",
    "ivo",
    "jun",
    "kai",
    "lea",
    "max",
    "ed",
    "noor",
    "olga",
]
SURNAMES = [
    "Smith",
    "Jones",
    "Müller",
    "Okafor",
    "Tanaka",
    "Rossi",
    "Novak",
    "Silva",
    "Khan",
    "Larsen",
    "Dubois",
    "Cohen",
    "West",
    "Day",
    "Park",
    "Young",
]
ID_FORMATS = [
    *(
        lambda index, template=template: template.format(index + 1)
        for template in (
            *("subj{:02}", "pat{:02}", "Patient_{}", "case{:02}", "Case {}", "sub-{:03}", "P{:03}", "p{}", "ID{:04}"),
            *("{:03}", "{}", "MRN8{:05}", "s{:04}", "LIDC-IDRI-{:04}", "phantom{:02}", "TCGA-AB-{:04}", "AB{:02}"),
        )
    ),
    lambda index: NAMES[index],
    lambda index: NAMES[index].upper(),
    lambda index: f"{SURNAMES[index]}_{NAMES[index].title()}",
    lambda index: f"{random.Random(index).getrandbits(40):010X}",
]
ATTRIBUTES = [
    *(["export1", "export2"], ["2011", "2012", "2014"], ["20190304", "20200611"], ["t1", "t2"], ["T1", "FLAIR"]),
    *(["left", "right"], ["L", "R"], ["pre", "post"], ["visit1", "visit2", "visit3"], ["siteA", "siteB"]),
    *(["ses-01", "ses-02"], ["foo", "bar"], ["acq1", "acq2"], ["upper", "lower"], ["CC", "MLO"], ["day0", "day14"]),
    [f"batch{number}" for number in range(1, 8)],
    [f"frame{number}" for number in range(7)],
    [f"slice_{number:03}" for number in range(40, 46)],
    [f"img{number}" for number in (1, 2, 3)],
    ["liver", "kidney", "spleen", "lung", "heart", "brain"],
]


def generate_layout(seed):
    """Return the true patient of each path. The ID and up to three attributes are in any order and nesting."""
    generator = random.Random(seed)
    format_id, attributes = generator.choice(ID_FORMATS), generator.sample(ATTRIBUTES, generator.randint(1, 3))
    position = generator.randint(0, len(attributes))
    separators = [generator.choice("//__-") for _ in attributes] + [".png"]
    patients = {}
    for patient in range(generator.randint(5, len(NAMES))):
        for _ in range(generator.randint(2, 6)):
            fields = [generator.choice(values) for values in attributes]
            fields.insert(position, format_id(patient))
            patients[Path("/data", "".join(map("".join, zip(fields, separators, strict=True))))] = patient
    return patients


def get_groups(keys):
    groups = defaultdict(set)
    for index, key in enumerate(keys):
        groups[key].add(index)
    return sorted(map(sorted, groups.values()))


def list_suggested_patterns(error):
    return re.findall(r"patient_pattern='([^']+)'", str(error))


def test_no_generated_layout_divides_a_patient():
    exact_count, layout_count = 0, 400
    for seed in range(layout_count):
        truth = generate_layout(seed)
        cases = [{"image": path} for path in truth]
        try:
            assign_patients(cases, None)
        except InputError as error:
            assert list_suggested_patterns(error), seed
            continue
        assert len({(truth[case["image"]], case["patient"]) for case in cases}) == len(set(truth.values())), seed
        train, val = ({truth[case["image"]] for case in part} for part in split_cases(cases, seed=seed).values())
        assert not train & val, seed
        exact_count += get_groups(truth.values()) == get_groups(case["patient"] for case in cases)
    assert exact_count > 0.8 * layout_count


@pytest.mark.parametrize(
    ("template", "variants"),
    [
        ("export{1}/subj{0:02}_img{1}", (1, 2)),
        ("{1}/{name}/frame3", (2011, 2012)),
        ("{1}_case{0:02}", ("t1", "t2")),
        ("pat{0:02}_{1}", ("left", "right")),
        ("{1}Pat{0:02}", ("left", "right")),
        ("{name}_{1}", ("left", "right")),
        ("{0:03}{1}", "ab"),
        ("sub-{0:02}/ses-{1}/anat/sub-{0:02}_ses-{1}_T1w", (1, 2)),
        ("{1}/TCGA-A{0}-A0{0}Z-{1}-01-TS1", ("01A", "11A")),
        ("tile_{0}_{1}", (0, 256)),
        ("20{0:02}/frame{1}", (1, 2)),
        ("T{0}_{1}", (1, 2)),
        ("{1}/40{0}919/frame3", (2011, 2012)),
        ("{1}_{0:02}", ("tumor", "normal")),
        ("patch_{1}_{1}_40{0}{0}9{0}", (1, 2, 3)),
        ("export{1}/patch_3_{1}_40{0}{0}9{0}", (1, 2)),
        ("tile_{0}_{1}_{1}", (10240, 10496, 10752)),
    ],
)
@pytest.mark.parametrize("patient_count", [3, 8])
def test_layout_is_grouped_by_patient(template, variants, patient_count):
    truth = [(index, variant) for index in range(1, patient_count + 1) for variant in variants]
    paths = [Path(template.format(*fields, name=NAMES[fields[0]]) + ".png") for fields in truth]
    assert get_groups(guess_patients(paths)[0]) == get_groups(index for index, _ in truth)


@pytest.mark.parametrize(
    ("template", "variants"),
    [
        ("export{1}/{0:03}", (1, 2)),
        ("{1}/{0}", (2011, 2012)),
        ("{1}_{0:02}", ("foo", "bar")),
        ("scan{1}_{name}", (1, 2)),
        ("acq{1}/{name}/1", (1, 2)),
    ],
)
def test_ambiguous_layout_asks_and_offers_each_answer(template, variants):
    truth = [(index, variant) for index in range(1, 9) for variant in variants]
    paths = [Path("/data", template.format(*fields, name=NAMES[fields[0]]) + ".png") for fields in truth]
    with pytest.raises(InputError, match=r"which part of .* is the patient") as error:
        guess_patients(paths)
    actual = [get_groups(guess_patients(paths, pattern)[0]) for pattern in list_suggested_patterns(error.value)]
    assert actual == [get_groups(row[1] for row in truth), get_groups(row[0] for row in truth), get_groups(truth)]


SITES = ("oslo", "lima", "paris", "tokyo", "cairo", "quito")


@pytest.mark.parametrize(
    ("template", "variants", "probability"),
    [
        ("{1}/{0:02}", ("alpha", "beta", "gamma", "delta", "epsilon"), 1),
        ("{1}/{0:02}", SITES, 0.5),
        ("{1}/{0:02}/ct", SITES, 1),
        ("{1}/{record}", SITES, 1),
        ("{1}_{1}_{record}", range(6), 1),
        ("patch_{1}_{1}_{0:03}", range(6), 1),
    ],
)
def test_number_that_may_be_the_patient_asks(template, variants, probability):
    generator = random.Random(0)
    truth = [(index, variant) for index in range(1, 21) for variant in variants if generator.random() < probability]
    paths = [Path("/data", template.format(*row, record=405193 + row[0] ** 3) + ".png") for row in truth]
    with pytest.raises(InputError, match=r"which part of .* is the patient") as error:
        guess_patients(paths)
    pattern = list_suggested_patterns(error.value)[1]
    assert get_groups(guess_patients(paths, pattern)[0]) == get_groups(row[0] for row in truth)


def test_sampled_frames_need_no_question():
    truth = [(name, number) for name in NAMES[:6] for number in range(0, 60, 5)]
    assert guess_patients([Path(f"{name}/{number:05}.jpg") for name, number in truth])[0] == [row[0] for row in truth]


def test_decathlon_hippocampi_are_paired():
    paths = [Path(f"imagesTr/hippocampus_{number:03}.nii.gz") for number in (1, 2, 4, 5)]
    assert guess_patients(paths)[0] == [f"hippocampus_{number:03}" for number in (1, 1, 3, 5)]


def test_few_named_directories_with_numbered_files_ask():
    with pytest.raises(InputError, match="if it is 'ann'"):
        guess_patients([Path(name) for name in ("ann/IMG_1.png", "ann/IMG_2.png", "bob/IMG_3.png", "bob/IMG_4.png")])


@pytest.mark.parametrize("stems", [("1", "2", "1"), ("pat1_a", "pat1_b", "pat1_c")])
def test_same_names_in_two_splits_ask(tmp_path, stems):
    names = [f"{split}/{stem}" for split, stem in zip(("train", "train", "val"), stems, strict=True)]
    create_files(tmp_path, *(name + suffix for name in names for suffix in (".png", "_mask.png")))
    with pytest.raises(InputError, match=r"is in train and .* in val.*Are they one patient") as error:
        read_cases(tmp_path)
    cases = read_cases(tmp_path, patient_pattern=list_suggested_patterns(error.value)[0])
    assert [case["patient"] for case in cases] == [name.partition("_")[0] for name in names]


def write_list(directory, header, rows):
    create_files(directory, *(f"{index}.png" for index in range(len(rows))))
    lines = [f"image,{header}", *(f"{index}.png,{row}" for index, row in enumerate(rows))]
    (directory / "list.csv").write_text("\n".join(lines))
    return directory / "list.csv"


@pytest.mark.parametrize(
    "column",
    ["Case ID", "PID", "MRN", "participant_id", "Patient No", "Patient #", "subj", "PatientName", "Pat.-Nr.", "case"],
)
def test_patient_column_synonyms_are_recognized(tmp_path, column):
    cases = read_cases(write_list(tmp_path, column, ["A-07", "a7", "B1"]), None)
    assert [case["patient"] for case in cases] == ["A-07", "A-07", "B1"]


def test_most_certain_patient_column_is_used(tmp_path):
    path = write_list(tmp_path, "Case ID,Patient Name,Patient ID", ["c1,x,A", "c2,x,A", "c3,x,B"])
    assert [case["patient"] for case in read_cases(path, None)] == ["A", "A", "B"]


@pytest.mark.parametrize(
    ("header", "rows"),
    [("Kennung", "aabbccddee"), ("study_id", "aabb"), ("Case ID,who", ["1,X1", "2,X1", "3,X2"]), ("", "aabbccddee")],
)
def test_unrecognized_column_that_groups_rows_asks(tmp_path, header, rows):
    path = write_list(tmp_path, header, rows)
    with pytest.raises(InputError, match=f"in the column '{header.split(',')[-1] or 'column 2'}'. Is that the patient"):
        read_cases(path, None)
    assert len({case["patient"] for case in read_cases(path, None, ".+")}) == len(rows)


def test_attribute_column_that_groups_rows_is_named(tmp_path, caplog):
    path = write_list(tmp_path, "Age (years),accession", [f"{50 + index // 2},A{index}" for index in range(12)])
    assert len({case["patient"] for case in read_cases(path, None)}) == 12
    assert "'Age (years)' groups rows" in caplog.text
    assert "accession" not in caplog.text


@pytest.mark.parametrize(
    ("pattern", "patient_count"),
    [
        ("dental/polymtl-upper/*", 8),
        ("dental/teeth3ds-30k/*", 2),
        ("msi_us/imac_seldi/*", 14),
        ("openkbp/imagesTr/*", 60),
        ("pathology/monuseg-tcga-nc/*", 10),
        ("pathology/scanner-pairs/*/*", 6),
        ("segmentation/ecssd/images/*", 212),
    ],
)
def test_real_names_need_no_question(real_data, pattern, patient_count):
    assert len(set(guess_patients(sorted(real_data.glob(pattern)))[0])) == patient_count
