import queue

import phase
import torch
import transformers


class Evaluation(transformers.TrainerCallback):
    def on_step_end(self, _arguments, state, _control, **_others):
        if state.global_step == 5:
            if phase.IS_HUNG:
                queue.Queue().get()  # CULPRIT
            phase.compute()


config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (64, 16))]
arguments = transformers.TrainingArguments("out", max_steps=8, logging_steps=1, use_cpu=True, report_to="tensorboard")
transformers.Trainer(
    transformers.GPT2LMHeadModel(config), arguments, train_dataset=texts, callbacks=[Evaluation()]
).train()
