import shutil

import torch

from monai_ext.bundle import find_bundle, open_workflow


def test_ensemble_member_receives_the_settings_that_describe_the_inputs(tmp_path):
    bundle = shutil.copytree(find_bundle("teeth_semantic_segmentation"), tmp_path / "run")
    settings = {"ensemble": [str(bundle)], "jaw": "upper", "side": "left", "scale": 10.0, "device": "cpu"}
    parser = open_workflow(bundle, "inference", settings | {"bundle_root": bundle}).parser
    (bundle / "models").mkdir()
    torch.save(parser.get_parsed_content("network_def").state_dict(), bundle / "models/model.pt")
    (member,) = parser.get_parsed_content("evaluator#ensemble")
    assert (member.inferer.jaw, member.inferer.side) == ("upper", "left")
    assert member.dataset.transform.transforms[0].scale == 10
