"""A program that calls a model package as ModelArts does: python -c SERVE PACKAGE IMAGE"""

SERVE = """
import json, sys, types
base = sys.modules["model_service.pytorch_model_service"] = types.ModuleType("base")  # ModelArts supplies this
base.PTServingBaseService = object
sys.modules["common"] = sys.modules["train_torch_seg"] = None
sys.path.insert(0, sys.argv[1])
from customize_service import SegmentationService
service = SegmentationService("model", sys.argv[1] + "/model.pth")
request = {"input_img": {"photo.png": open(sys.argv[2], "rb")}}
print(json.dumps(service._postprocess(service._inference(service._preprocess(request)))))
"""
