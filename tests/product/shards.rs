//! Tests sharded runs, which share one case list and one output directory.

use std::process::Stdio;

use crate::{resume::create_dataset, support::ABOVE_100_3D};

#[test]
fn shards_are_disjoint_complete_and_resumable() {
    let directory = create_dataset(7);
    let run_shard = |shard: &str| {
        directory.run(0, &format!("predict in -o out --shard {shard} {ABOVE_100_3D}"))
    };
    run_shard("1/3").assert_stderr_contains(&[
        "2 of the cases, and 5 belong to other shards",
        "2 cases done on",
    ]);
    assert_eq!(directory.list_files("out"), ["01.nii.gz", "04.nii.gz"]);
    run_shard("0/3").assert_stderr_contains(&[
        "3 of the cases, and 4 belong to other shards",
        "3 cases done on",
    ]);
    std::fs::remove_file(directory.path("out/04.nii.gz")).unwrap();
    run_shard("1/3").assert_stderr_contains(&["1 case done already", "1 case done on"]);
    run_shard("2/3").assert_stderr_contains(&["2 cases done on"]);
    run_shard("8/9").assert_stderr_contains(&["0 of the cases"]);
    directory.run(0, &format!("predict in -o whole {ABOVE_100_3D}"));
    assert!(directory.read_files("out") == directory.read_files("whole"));
    assert!(directory.run(0, "status out").stdout.starts_with("7 done"));
}

#[test]
fn job_array_tasks_merge_their_scores_into_the_reports_of_an_unsharded_run() {
    let mut directory = create_dataset(11);
    directory.write("in/05.nii.gz", "damaged");
    let command_line =
        format!("validate in --labels truth -o out --metrics dice,hd95 {ABOVE_100_3D}");
    directory.run(1, &command_line);
    let unsharded_outputs = directory.read_files("out");
    std::fs::remove_dir_all(directory.path("out")).unwrap();
    directory
        .run(2, &format!("{command_line} --shard slurm"))
        .assert_stderr_contains(&["not a task of a Slurm job array"]);

    for (name, value) in [("MIN", "1"), ("MAX", "4"), ("COUNT", "4"), ("ID", "1")] {
        directory.environment.push((format!("SLURM_ARRAY_TASK_{name}"), value.into()));
    }
    directory
        .run(0, &format!("{command_line} --shard slurm"))
        .assert_stderr_contains(&["cover this shard alone"]);
    assert_eq!(directory.list_files("out"), [""; 0]);
    let remaining_tasks = ["2", "3", "4"].map(|id| {
        let mut command = directory.create_command(&format!("{command_line} --shard slurm"));
        command
            .env("SLURM_ARRAY_TASK_ID", id)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    });
    assert_eq!(remaining_tasks.map(|mut task| task.wait().unwrap().code().unwrap()), [1, 0, 0]);
    assert!(directory.read_files("out") == unsharded_outputs, "{:?}", directory.list_files("out"));
}
