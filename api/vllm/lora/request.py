"""Which adapter a prompt is to run on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """The adapter is loaded when it is first asked for, or with `load_inplace`, at every call."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
