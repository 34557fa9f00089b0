"""ModelArts inference service: answers a multipart `input_img` with its mask, as a base64 PNG."""

import base64
import io
import json
import runpy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from model_service.pytorch_model_service import PTServingBaseService
from PIL import Image


class SegmentationService(PTServingBaseService):
    def __init__(self, model_name: str, model_path: str) -> None:
        self.model_name, self.model_path = model_name, model_path
        folder = Path(model_path) if Path(model_path).is_dir() else Path(model_path).parent
        self.session: Any = None
        if (folder / "model.onnx").exists():  # unlike TorchScript, this opens beside an older PyTorch
            import onnxruntime

            self.session = onnxruntime.InferenceSession(str(folder / "model.onnx"))
        else:
            self.device = "cuda" if torch.cuda.is_available() else "cpu"
            self.model = torch.jit.load(str(folder / "model.pt"), map_location=self.device).eval()
        self.class_names = json.loads((folder / "classes.json").read_text())
        self.pixel_range = json.loads((folder / "pixel_range.json").read_text())
        # The code that read the training images. The platform may not have this folder on its import path.
        self.read_image = runpy.run_path(str(folder / "pixels.py"))["read"]

    def _preprocess(self, data: Any) -> Any:
        (upload,) = data["input_img"].values()
        image = self.read_image(upload, self.pixel_range)
        return {"input_img": torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()}

    def _inference(self, data: Any) -> Any:
        pixels = data["input_img"]
        if self.session:
            logits = self.session.run(None, {"pixels": pixels.numpy()})[0]
        else:
            with torch.no_grad():
                logits = self.model(pixels.to(self.device)).cpu().numpy()
        return {"mask": logits[0].argmax(0).astype(np.uint8)}

    def _postprocess(self, data: Any) -> Any:
        mask, png = data["mask"], io.BytesIO()
        Image.fromarray(mask).save(png, "PNG")
        shares = np.bincount(mask.ravel()) / mask.size
        return {
            "width": mask.shape[1],
            "height": mask.shape[0],
            "mask_png": base64.b64encode(png.getvalue()).decode(),
            "shares": {name: float(share) for name, share in zip(self.class_names, shares) if share},
        }
