from monai_ext.metrics import (
    MetastasisScoring,
    to_table,
)


def test_resampled_patient_keeps_stage():
    def create_row(name, true_class, predicted_class):
        predictions = {
            f"{column}_{variant}": value
            for column, value in (("class", predicted_class), ("probability", 0.5))
            for variant in ("with_crf", "without_crf")
        }
        return {"name": name, "patient": name[0], "true_class": true_class, **predictions}

    rows = [
        create_row("a1", "macro", "macro"),
        create_row("a2", "micro", "itc"),
        create_row("b1", "negative", "negative"),
    ]
    assert MetastasisScoring().summary(to_table(rows + rows[:2]))["kappa"] == 1
