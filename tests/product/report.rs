//! Tests report.html, also in Chromium, and the preview images.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    sync::mpsc,
    time::Duration,
};

use ndarray::{Array3, s};
use serde_json::{Value, json};
use slabwise::{Classes, LabelMap, Metric, Scores, Scoring};

use crate::{
    nifti_fixture::Volume,
    support::{ABOVE_100_2D, ABOVE_100_3D, TestDirectory},
};

/// Opens `page` in Chromium, runs `script` as a JavaScript function body once the page has
/// rendered, and returns its result. Panics if Chromium cannot be started.
fn evaluate_in_browser(directory: &TestDirectory, page: &str, script: &str) -> Value {
    let driver = format!(
        "<script type=module>
        const queryAll = (selector) => [...document.querySelectorAll(selector)];
        const getTexts = (selector) => queryAll(selector).map((element) => element.textContent);
        while (queryAll('main')[0].hidden) await new Promise((resolve) => setTimeout(resolve, 20));
        await Promise.all(queryAll('img').map((image) => image.decode()));
        console.log('@@' + JSON.stringify((() => {{ {script} }})()) + '@@');
        </script>"
    );
    directory.write("driven.html", directory.read_text(page) + &driver);
    let mut command = Command::new(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
    command.args("--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --disable-sync --enable-logging=stderr".split(' '));
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&directory.path(page).metadata().unwrap()) == 0 {
        command.arg("--no-sandbox");
    }
    command
        .arg(format!("--user-data-dir={}", directory.path("profile").display()))
        .arg(directory.path("driven.html"));
    command.stdout(Stdio::null()).stderr(Stdio::piped());
    let mut browser =
        command.spawn().expect("Chromium must be on PATH, or CHROMIUM must be its path");
    let log = BufReader::new(browser.stderr.take().unwrap());
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        sender.send(log.lines().map_while(Result::ok).find(|line| line.contains("CONSOLE")))
    });
    let line = receiver.recv_timeout(Duration::from_secs(120));
    browser.kill().and_then(|()| browser.wait()).unwrap();
    let line = line.unwrap().expect("the browser logged no console message");
    serde_json::from_str(line.split("@@").nth(1).unwrap_or_else(|| panic!("{line}"))).unwrap()
}

/// Case names that HTML or a spreadsheet would interpret unless they are escaped.
#[cfg(unix)]
const SPECIAL_NAMES: [&str; 3] =
    ["<script>", "=1+1", "<!--<img src=x onerror=console.log(1)>&amp;"];

/// Returns a test directory with the reports for `SPECIAL_NAMES` in `out`.
#[cfg(unix)]
fn validate_special_names() -> TestDirectory {
    let directory = TestDirectory::new();
    // The marker has 4 slices, so the cases have Dice 0.4, 1 and 0.6667.
    for (name, slice_count) in SPECIAL_NAMES.into_iter().zip([2, 5, 3]) {
        let mut ground_truth = Volume::marker_labels();
        ground_truth.values.slice_mut(s![slice_count.., .., ..]).fill(0);
        directory.write(&format!("in/{name}.nii"), Volume::marker().to_nifti());
        directory.write(&format!("truth/{name}.nii"), ground_truth.to_nifti());
    }
    let regions = "--regions </script><b>=1 --metrics dice,hd";
    directory.run(0, &format!("validate in --labels truth -o out {regions} {ABOVE_100_3D}"));
    directory
}

#[cfg(unix)]
#[test]
fn csv_escapes_a_case_name_that_is_a_formula() {
    assert!(validate_special_names().read_text("out/scores.csv").contains("\n'=1+1,"));
}

#[cfg(unix)]
#[test]
#[ignore = "needs Chromium"]
fn page_escapes_names_sorts_cases_and_renders_the_worst_cases() {
    let directory = validate_special_names();
    let script = "
        const getCases = () => getTexts('#cases td:first-child');
        const initialOrder = getCases(), mean = getTexts('#means b')[0];
        queryAll('#cases th button')[4].click();
        const byDistance = getCases();
        queryAll('#metrics button')[1].click();
        return [initialOrder, byDistance, mean, getTexts('#classes td').slice(0, 4),
            getTexts('article h3'), getTexts('figcaption').slice(0, 1), queryAll('img').length,
            queryAll('script').length];";
    let [worst, best, middle] = SPECIAL_NAMES;
    let expected = json!([
        [worst, middle, best],
        [best, middle, worst],
        "0.6889",
        ["1", "</script><b>", "3", "1.67"],
        [worst, middle],
        ["axial slice 3"],
        6,
        3
    ]);
    assert_eq!(evaluate_in_browser(&directory, "out/report.html", script), expected);
}

/// Returns a test directory with a `report.html` of 1000 cases and 118 classes.
fn create_large_report() -> TestDirectory {
    let directory = TestDirectory::new();
    let mut random = fastrand::Rng::with_seed(1);
    let mut scoring = Scoring::default();
    scoring.metrics = Some(vec![Metric::Dice, Metric::Iou, Metric::Hd95, Metric::Nsd]);
    let mut scores = Scores::new(Classes::numbered(118).unwrap(), &scoring).unwrap();
    for case in 0..1000 {
        let [predicted, ground_truth] = [0; 2].map(|_| {
            Array3::from_shape_fn((1, 118, 24), |(_, y, _)| y as u8 * u8::from(random.bool()))
        });
        scores
            .add(
                &format!("case {case}"),
                &LabelMap::U8(predicted),
                &LabelMap::U8(ground_truth),
                &[1.0, random.f64() + 0.5],
            )
            .unwrap();
    }
    scores.write(directory.path("report.html")).unwrap();
    directory
}

#[test]
fn large_report_is_smaller_than_2_mib() {
    let byte_count = create_large_report().read("report.html").len();
    assert!(byte_count < 2 << 20, "{byte_count}");
}

#[test]
#[ignore = "needs Chromium"]
fn large_report_renders_all_rows_only_on_request() {
    let script = "
        const hasFewElements = queryAll('*').length < 5000;
        queryAll('#more')[0].click();
        return [hasFewElements, queryAll('#classes tbody tr').length,
            queryAll('#cases tbody tr').length];";
    let actual = evaluate_in_browser(&create_large_report(), "report.html", script);
    assert_eq!(actual, json!([true, 117, 1000]));
}

fn read_rgb_image(directory: &TestDirectory, name: &str) -> image::RgbImage {
    image::load_from_memory(&directory.read(name)).unwrap().into_rgb8()
}

fn is_colored(image: &image::RgbImage, x: u32, y: u32) -> bool {
    let [red, green, blue] = image.get_pixel(x, y).0;
    red != green || green != blue
}

#[test]
fn preview_has_three_planes_with_physical_aspect_ratio_in_any_axis_order() {
    let directory = TestDirectory::new();
    // The scan is 8 mm wide, 9 mm deep and 20 mm high, so the preview has 32 pixels per mm.
    let mut scan = Volume::marker();
    scan.axis_vectors[0][2] = 2.0;
    for axis_order in [0, 11, 21, 46] {
        directory
            .write(&format!("in/{axis_order}.nii"), scan.with_axis_order(axis_order).to_nifti());
    }
    directory.run(0, &format!("predict in -o out --preview {ABOVE_100_3D}"));
    let reference = read_rgb_image(&directory, "out/0_preview.png");
    assert_eq!(reference.dimensions(), (256 + 4 + 256 + 4 + 288, 640));
    // The marker is on the patient's left and inferior, which is the lower right of the coronal
    // view.
    assert!(
        is_colored(&reference, 260 + 230, 450)
            && !is_colored(&reference, 260 + 20, 450)
            && !is_colored(&reference, 260 + 230, 190)
    );
    for axis_order in [11, 21, 46] {
        assert!(
            read_rgb_image(&directory, &format!("out/{axis_order}_preview.png")) == reference,
            "{axis_order}"
        );
    }
}

#[test]
fn preview_of_a_2d_image_is_colored_exactly_at_labeled_pixels() {
    let directory = TestDirectory::new();
    directory.run(0, &format!("predict data:pictures/l.png -o mask.png --preview {ABOVE_100_2D}"));
    let preview = read_rgb_image(&directory, "mask_preview.png");
    let labels = directory.read_labels("mask.png");
    let (_, height, width) = labels.dim();
    for ((_, y, x), &label) in labels.indexed_iter() {
        let to_preview_pixel = |index: usize, length: usize, preview_length: u32| {
            (2 * index as u32 + 1) * preview_length / (2 * length as u32)
        };
        assert_eq!(
            is_colored(
                &preview,
                to_preview_pixel(x, width, preview.width()),
                to_preview_pixel(y, height, preview.height())
            ),
            label > 0
        );
    }
}
