"""The scripts that public_scripts.py runs: each one's repository, commit, command and data."""

from dataclasses import dataclass, field

import stand_ins

# By the name of its checkout: a repository on GitHub, and the commit.
REPOSITORIES = {
    "examples": ("pytorch/examples", "77f55b912142e11fcfdf5b530231fb9c52f181e8"),
    "pytorch-lightning": (
        "Lightning-AI/pytorch-lightning",
        "7f0c3436cd3f6ad3753125672024fc415cbcb414",
    ),
    "peft": ("huggingface/peft", "5d602fdbff04c33c1c4de55cda9d4ae1d7cb7e40"),
    "accelerate": ("huggingface/accelerate", "16cb6eb80dd9aa8b4df1a63ef57863e455d53b83"),
    "trl": ("huggingface/trl", "f2cd57710ae345ea6428ae95363267fcf38a3dc8"),
    "pytorch-image-models": (
        "huggingface/pytorch-image-models",
        "aa4b5850c1543fa488abf260f18390eda46cf85d",
    ),
    "cleanrl": ("vwxyzjn/cleanrl", "fe8d8a03c41a7ef5b523e2e354bd01c363e786bb"),
    "nanoGPT": ("karpathy/nanoGPT", "3adf61e154c3fe3fca428ad6bc3818b27a3b8291"),
    "makemore": ("karpathy/makemore", "988aa59e4d8fefa526d06f3b453ad116258398d4"),
    # No script is from here. Two of them load its metrics.
    "evaluate": ("huggingface/evaluate", "a7dd338386a4fae9a1767e05eb9ef9479513d9e8"),
}


@dataclass
class Script:
    # Where the command runs: a checkout's name, and a folder in it.
    folder: str
    # What follows `python`.
    command: str
    # The stand-in for each path, which is relative to the folder.
    data: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)
    processes: int = 1
    # The findings of `check` that are true of it, each with the reason.
    faults: dict = field(default_factory=dict)


MNIST = {"../data": stand_ins.mnist}
PICTURES = {"pictures": stand_ins.picture_folders}
TEXT = {"text": stand_ins.text_files}
MRPC = {
    "bert-base-cased": stand_ins.tiny_bert,
    "nyu-mll/glue": stand_ins.sentence_pairs,
    "glue": stand_ins.glue_metric,
}
LIGHTNING_MNIST = {"../../Datasets": stand_ins.mnist_of_full_length, "data": stand_ins.mnist}
TRAINER = "--output_dir out --num_train_epochs 5 --learning_rate 1e-3 --use_cpu"

SCRIPTS = {
    "mnist": Script("examples/mnist", "main.py --epochs 3 --batch-size 16 --save-model", MNIST),
    "vae": Script("examples/vae", "main.py --epochs 3 --batch-size 16", MNIST),
    "dcgan": Script(
        "examples/dcgan",
        "main.py --dataset mnist --dataroot ../data --niter 3 --batchSize 16 --ngf 8 --ndf 8",
        MNIST,
    ),
    "word_language_model": Script(
        "examples/word_language_model",
        "main.py --data text --epochs 5 --emsize 32 --nhid 32 --batch_size 8 --use-optimizer"
        " --lr 0.003",
        TEXT,
    ),
    "regression": Script("examples/regression", "main.py"),
    "time_sequence": Script(
        "examples/time_sequence_prediction",
        "train.py --steps 8",
        {"traindata.pt": stand_ins.sine_waves},
        # It loads a NumPy array with torch.load.
        variables={"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"},
    ),
    "forward_forward": Script(
        "examples/mnist_forward_forward", "main.py --epochs 50", {"data": stand_ins.mnist}
    ),
    "siamese": Script("examples/siamese_network", "main.py --epochs 3 --batch-size 20", MNIST),
    "gat": Script(
        "examples/gat",
        "main.py --epochs 60 --hidden-dim 8 --num-heads 1 --val-every 5",
        {"cora": stand_ins.citations},
    ),
    "imagenet": Script(
        "examples/imagenet",
        "main.py pictures --arch shufflenet_v2_x0_5 --epochs 4 --batch-size 4 --workers 2"
        " --lr 0.01",
        PICTURES,
    ),
    "lightning_autoencoder": Script(
        "pytorch-lightning/examples/pytorch/basics",
        "autoencoder.py --trainer.max_epochs 3 --trainer.limit_train_batches 20"
        " --trainer.limit_val_batches 4",
        LIGHTNING_MNIST,
    ),
    "lightning_classifier": Script(
        "pytorch-lightning/examples/pytorch/basics",
        "backbone_image_classifier.py --trainer.max_epochs 4 --trainer.limit_train_batches 30"
        " --trainer.limit_val_batches 4 --trainer.accumulate_grad_batches 2"
        " --trainer.gradient_clip_val 1",
        LIGHTNING_MNIST,
        faults={"loss-input": "Its backbone ends in a ReLU, and that goes to the cross-entropy."},
    ),
    "fabric_kfold": Script(
        "pytorch-lightning/examples/fabric/kfold_cv",
        "train_fabric.py --epochs 2 --folds 2 --batch-size 8",
        {"../../../Datasets": stand_ins.mnist},
    ),
    "trainer_text": Script(
        "peft/examples/olora_finetuning",
        "olora_finetuning.py --base_model gpt --data_path pairs --num_epochs 3 --batch_size 4"
        " --eval_step 20 --save_step 20 --device_map cpu --dtype float32 --lora_r 4",
        {"gpt": stand_ins.tiny_gpt, "pairs": stand_ins.instructions},
    ),
    "trainer_pictures": Script(
        "peft/examples/frod_finetuning",
        f"frod_image_classification.py --model_name_or_path vit --data_dir cars {TRAINER}"
        " --per_device_train_batch_size 2 --gradient_accumulation_steps 2"
        " --dataloader_num_workers 2 --save_total_limit 1 --report_to tensorboard",
        {"vit": stand_ins.tiny_vit, "cars": stand_ins.picture_tables},
    ),
    "accelerate_ddp": Script(
        "accelerate/examples/by_feature",
        "gradient_accumulation.py --cpu --gradient_accumulation_steps 2",
        MRPC,
        processes=2,
    ),
    "accelerate_nlp": Script(
        "accelerate/examples",
        "complete_nlp_example.py --cpu --checkpointing_steps epoch --output_dir out",
        MRPC,
    ),
    "trl_sft": Script(
        "trl/trl/scripts",
        f"sft.py --model_name_or_path gpt --dataset_name pairs {TRAINER} --use_peft",
        {"gpt": stand_ins.tiny_gpt, "pairs": stand_ins.completions},
    ),
    "trl_dpo": Script(
        "trl/trl/scripts",
        f"dpo.py --model_name_or_path gpt --dataset_name pairs {TRAINER} --max_length 128"
        " --per_device_train_batch_size 2 --gradient_accumulation_steps 2",
        {"gpt": stand_ins.tiny_gpt, "pairs": stand_ins.preferences},
    ),
    "timm": Script(
        "pytorch-image-models",
        "train.py --data-dir pictures --model test_resnet --num-classes 10 --img-size 32"
        " --device cpu --epochs 4 --warmup-epochs 1 --batch-size 4 --workers 1 --mixup 0.2"
        " --model-ema --checkpoint-hist 1",
        PICTURES,
    ),
    "cleanrl_ppo": Script("cleanrl", "cleanrl/ppo.py --total-timesteps 2048"),
    "cleanrl_dqn": Script(
        "cleanrl",
        "-m cleanrl.dqn --total-timesteps 1500 --learning-starts 500"
        " --target-network-frequency 100",
    ),
    "nanogpt": Script(
        "nanoGPT",
        "train.py config/train_shakespeare_char.py --device=cpu --compile=True --block_size=32"
        " --batch_size=8 --gradient_accumulation_steps=2 --n_layer=1 --n_head=2 --n_embd=32"
        " --max_iters=60 --warmup_iters=5 --lr_decay_iters=60 --eval_interval=15 --eval_iters=4",
        {"data/shakespeare_char": stand_ins.characters},
    ),
    "makemore": Script("makemore", "makemore.py --max-steps 60 --n-layer 2 --num-workers 2"),
}
