"""Drawings, chats that show them, and the reference for a vision model."""

import base64
import io

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3Processor
from transformers.models.qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.models import TOLERANCE, gap

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawing(colour, size=(96, 64), format="PNG"):
    image, file = Image.new("RGB", size, "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((8, 8, size[0] - 8, size[1] - 8), colour)
    image.save(file, format)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Which colour is it?"}]}]


RED, BLUE = drawing("red"), drawing("blue")


class Reference:
    def __init__(self, source, **options):
        self.processor = Idefics3Processor.from_pretrained(source, backend="pil")
        self.options = options
        self.base = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
        self._features = {}

    def adapted(self, target_modules=r".*text_model.*_proj"):
        torch.manual_seed(0)
        model = get_peft_model(self.base, LoraConfig(r=4, target_modules=target_modules))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(0, 0.02)
        return model.eval()

    @torch.no_grad()
    def assert_true(self, files, prompt, output, got):
        text = self.processor.apply_chat_template(
            chat(*"x" * len(files)), add_generation_prompt=True
        )
        images = [[Image.open(io.BytesIO(file)) for file in files]]
        inputs = self.processor(images, [text], return_tensors="pt", **self.options)
        assert inputs["input_ids"][0].tolist() == prompt
        if (key := tuple(files)) not in self._features:
            self._features[key] = self.base.get_image_features(
                inputs["pixel_values"], inputs["pixel_attention_mask"]
            )
        seen = {"image": self._features[key]}
        logits = self.base(torch.tensor([prompt + output]), mm_encoder_outputs=seen).logits
        table = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert gap(got, table[range(len(output)), output].tolist()) < TOLERANCE


class GridReference:
    """For Qwen. Its tokens, pixels and positions all come from transformers, and none from us."""

    def __init__(self, source, **options):
        self.processor = AutoProcessor.from_pretrained(source)
        self.processor.image_processor = Qwen2VLImageProcessorPil.from_pretrained(source, **options)

    def inputs(self, files, text):
        images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        return self.processor(images=images, text=[text], return_tensors="pt")

    def prompt(self, files):
        messages = chat(*"x" * len(files))
        text = self.processor.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        return self.inputs(files, text)["input_ids"][0].tolist()

    @torch.no_grad()
    def logprobs(self, model, files, prompt, output):
        seen = self.processor.image_processor(
            [Image.open(io.BytesIO(file)).convert("RGB") for file in files], return_tensors="pt"
        )
        tokens = torch.tensor([prompt + output])
        kinds = (tokens == self.processor.image_token_id).long()
        logits = model(input_ids=tokens, mm_token_type_ids=kinds, **seen).logits
        table = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        return table[range(len(output)), output].tolist()
