"""Tiny checkpoints with an MTP head under its published names, and the head's logits in torch.

transformers has no heads. So a model gets a third layer, which is then saved as the head's.
"""

import copy
import json
import re

import torch
from safetensors.torch import load_file, save_file

from .tiny_checkpoints import FAMILIES, from_pretrained, save

_WIDTH = 48
_DEEPSEEK = ["model.layers.2." + own for own in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
_QWEN = ["mtp." + own for own in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")]


class WithHead:
    def __init__(self, folder, family, predictive=False):
        """If `predictive`, no layer adds anything, and the head makes the model's next token."""
        fields, self._plus_one = copy.deepcopy(FAMILIES[family]), family.startswith("qwen")
        text = fields.get("text_config", fields)
        text |= {"num_hidden_layers": 3, "max_position_embeddings": 320}
        if self._plus_one:
            text["layer_types"] = [*text["layer_types"], "full_attention"]
        self.folder = save(folder, family, **fields)
        self._model = from_pretrained(folder)

        tensors = {
            name: own.clone() for name, own in load_file(folder / "model.safetensors").items()
        }
        neutral = float(not self._plus_one)
        own = [torch.normal(neutral, 0.3, (_WIDTH,)) for _ in range(3)]
        own.append(torch.normal(0, 0.15, (_WIDTH, 2 * _WIDTH)))
        if predictive:
            own[0], own[3] = torch.full((_WIDTH,), neutral), torch.eye(_WIDTH, 2 * _WIDTH)
            own[2] = self._model.get_decoder().norm.weight.data
            for name, tensor in tensors.items():
                if re.search(r"\.(o|out|down)_proj", name):
                    tensor.zero_()
        self._own = [tensor.bfloat16() for tensor in own]
        if self._plus_one:
            tensors = {re.sub(r".*layers\.2\.", "mtp.layers.0.", n): t for n, t in tensors.items()}
        names = (f"{module}.weight" for module in (_QWEN if self._plus_one else _DEEPSEEK))
        save_file(tensors | dict(zip(names, self._own, strict=True)), folder / "model.safetensors")

        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        text |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
        text |= {key: text[key][:2] for key in ("layer_types", "mlp_layer_types") if text.get(key)}
        (folder / "config.json").write_text(json.dumps(config))

    @torch.no_grad()
    def logits(self, tokens, draft):
        """Return the head's logits for the token that follows `tokens` and `draft`."""
        outputs = []
        for count in range(len(draft) + 1):
            outputs.append(self._last_output(tokens + draft[:count], outputs))
        return self._model.lm_head(outputs[-1]).numpy()

    def _last_output(self, tokens, earlier):
        """The last rows take the head's `earlier` outputs in place of the model's hidden states."""
        text, outputs = self._model.get_decoder(), []
        embedding_gains, hidden_gains, final_gains, projection = (t.float() for t in self._own)

        def norm(x, gains):
            epsilon = text.config.rms_norm_eps
            return torch.rms_norm(x, (_WIDTH,), gains + self._plus_one, epsilon)

        def enter(_, inputs):
            hidden = text.norm(inputs[0])
            if earlier:
                hidden[0, -len(earlier) :] = torch.stack(earlier)
            following = text.embed_tokens(torch.tensor([tokens[1:]]))
            both = [norm(following, embedding_gains), norm(hidden, hidden_gains)]
            return torch.cat(both, -1) @ projection.T

        layer = text.layers[2]
        with (
            layer.register_forward_pre_hook(enter),
            layer.register_forward_hook(lambda _, __, output: outputs.append(output)),
        ):
            text(torch.tensor([tokens[:-1]]), use_cache=False)
        return norm(outputs[0][0, -1], final_gains)
