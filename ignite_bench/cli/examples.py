"""What each command's help says before its options. The tests run the examples."""

from typing import NamedTuple


class Guide(NamedTuple):
    purpose: str
    examples: dict[str, str]  # what it does, and the words after the command


_ONE_RUN = "It prints a summary and writes every step's time to a JSON file. Without a dataset, it generates images."

GUIDES = {
    "bench": Guide(
        "Races mixed precision against full precision, says whether it pays, and writes a report. On a CPU without "
        "bf16 hardware, it races our speed-ups against plain PyTorch instead.",
        {
            "On generated images": "",
            "On a workload of your own": "--workload examples.segmenter:small --batch_size 4",
        },
    ),
    "fp32": Guide(
        f"Trains once in IEEE single precision, with TF32 off. {_ONE_RUN}",
        {
            "A small model on generated images": "--model resnet18",
            "CIFAR-100 at batch 128 for one epoch; an empty folder gets the download": "/data/cifar100 128 1",
        },
    ),
    "amp": Guide(
        f"Trains once in mixed precision: fp16 on CUDA, and bf16 on a CPU. {_ONE_RUN}",
        {
            "Twenty seconds of CIFAR-100, and then what limits it": "/data/cifar100 --max_time 20 --diagnose",
            "On every visible GPU": "--backend nccl",
        },
    ),
    "apex": Guide(
        f"Trains once with NVIDIA Apex, which needs a GPU. {_ONE_RUN}",
        {
            "At level O2": "/data/cifar100 --opt O2",
            "With Apex's optimizer, on every visible GPU": "--optimizer apex_sgd --backend nccl",
        },
    ),
    "run": Guide(
        f"Trains once at --precision, or else at the recipe's. {_ONE_RUN}",
        {
            "A workload of your own": "--workload examples.segmenter:small --precision amp-bf16",
            "A language model, in tokens/s": "--recipe language-model --model gpt2 --sequence_length 512",
            "The latency of one image": "--model resnet18 --inference --batch_size 1 --epoch_length 300",
        },
    ),
    "watch": Guide(
        "Runs a training script unchanged, lets it warm up, measures some optimizer steps and ends it. The script "
        "really runs, and writes what it writes. Several commands are raced, with the first as the baseline.",
        {
            "A script's speed, and what limits it": '"python train.py --lr 3e-4"',
            "Is the new one slower?": '"python old.py" "python new.py" --within 2 --output race',
            "One that has no DataLoader": '"python train.py" --unit tokens --units_per_step 65536',
        },
    ),
    "sweep": Guide(
        "Runs every combination of comma-separated values several times, in fresh processes that take turns, and "
        "gives each speed-up with its interval. The first combination is the baseline.",
        {
            "Two precisions, until the speed-up is known to 2%": "/data/cifar100 --precision fp32,amp --max_time 10 "
            "--within 2",
            "Scaling over GPUs": "--precision amp --backend nccl --nproc_per_node 1,2,4,8",
        },
    ),
    "tune": Guide(
        "Searches precision, batch size, workers, layout, threads, sync and compilation within a budget, and prints "
        "the gain and a command that runs the winner. An option that you give is fixed.",
        {
            "Within five minutes": "/data/cifar10 --model resnet18 --budget 300",
            "On GPUs, losing under half a point": "/data/cifar10 --max_accuracy_drop 0.5 --backend nccl",
        },
    ),
    "fit": Guide(
        "Estimates the memory that one rank of a run would need, from a step on tensors that have no values. It needs "
        "no GPU, and the model may be far larger than this machine.",
        {
            "The largest batch on a GPU of 24 GiB": "--model resnet50 --image_size 224 --device cuda --memory_gb 24",
            "A language model, sharded over 8 ranks": "--recipe language-model --model llama-8b --shard "
            "--nproc_per_node 8 --memory_gb 80",
        },
    ),
    "compare": Guide(
        "Puts result files or folders side by side, with the first as the baseline. Runs of one setting are repeats.",
        {
            "Two folders": "base new",
            "Fail a CI job if NEW is over 5% slower": "base new --fail_if_slower 5",
            "Find the slow node": "fleet --by host",
        },
    ),
    "report": Guide(
        "Writes what compare shows to a file. The HTML has charts, and needs no network to be read.",
        {
            "A page to send to a colleague": "base new --output report.html",
            "A fleet, for a spreadsheet": "fleet --by host --output fleet.csv",
        },
    ),
    "predict": Guide(
        "Estimates throughput and efficiency on more ranks, from the result of a run with --diagnose.",
        {
            "On up to 1,024 ranks": "one.json",
            "On nodes with 8 ranks and 25 Gb/s": "one.json --ranks 16,64 --ranks_per_node 8 --link_gbps 25",
        },
    ),
    "doctor": Guide(
        "Shows the devices, libraries and precisions of this machine, and a dataset's classes and faults. It trains "
        "nothing. With --backend, it tests each device and the links between them.",
        {
            "This machine, and every image of a dataset": "/data/imagenet --deep",
            "Every GPU and their links": "--backend nccl",
            "Store this node's figures, to compare it with a fleet": "--output fleet/",
        },
    ),
}
