"""A worker for vLLM that can be told to lose a tensor without a word, as vLLM itself may."""

from vllm.v1.worker.cpu_worker import CPUWorker


class Forgetful(CPUWorker):
    lost = None

    def lose(self, part):
        """From now on, whatever has `part` in its name. None ends that."""
        self.lost = part

    def add_lora(self, request):
        manager = self.model_runner.lora_manager._adapter_manager
        layers = manager.modules
        # A layer that is never told of the adapter keeps an empty slot.
        for name, layer in layers.items():
            if self._loses(name):
                layer.set_lora = lambda slot, a, b, layer=layer: layer.reset_lora(slot)
            else:
                vars(layer).pop("set_lora", None)
        return super().add_lora(request)

    def reload_weights(self, tensors):
        def kept():
            for name, tensor in tensors:
                converted = tensor.double().float()  # Work on a tensor does not apply it.
                if not self._loses(name):
                    yield name, converted

        super().reload_weights(kept())
        for name, parameter in self.model_runner.model.named_parameters():
            if self.lost == f"after loading {name}":
                parameter.data.zero_()

    def _loses(self, name):
        return bool(self.lost) and self.lost in name
