//! Line charts, side by side in one SVG image.

use anyhow::Result;
use plotters::prelude::*;

const SIZE: (u32, u32) = (420, 320);
const FONT: &str = "sans-serif";
/// These can be told apart with any kind of colour vision.
const COLOURS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0)];

pub struct Chart {
    pub title: &'static str,
    pub axes: [&'static str; 2],
    /// A line that is alone needs no name.
    pub lines: Vec<(&'static str, Vec<(f64, f64)>)>,
}

pub fn draw(charts: &[Chart]) -> Result<String> {
    let mut svg = String::new();
    {
        let image =
            SVGBackend::with_string(&mut svg, (SIZE.0 * charts.len() as u32, SIZE.1)).into_drawing_area();
        image.fill(&WHITE)?;
        for (area, Chart { title, axes, lines }) in image.split_evenly((1, charts.len())).iter().zip(charts) {
            let points = lines.iter().flat_map(|(_, points)| points);
            let (right, top) = points.fold((1.0, 1.0), |(right, top), &(x, y)| (x.max(right), y.max(top)));
            let mut plot = ChartBuilder::on(area)
                .caption(title, (FONT, 18))
                .margin(14)
                .x_label_area_size(38)
                .y_label_area_size(58)
                .build_cartesian_2d(0.0..1.03 * right, 0.0..1.1 * top)?;
            plot.configure_mesh()
                .max_light_lines(0)
                .x_labels(7)
                .y_labels(7)
                .x_label_formatter(&f64::to_string)
                .y_label_formatter(&f64::to_string)
                .label_style((FONT, 14))
                .x_desc(axes[0])
                .y_desc(axes[1])
                .draw()?;
            for ((name, points), colour) in lines.iter().zip(COLOURS) {
                let line = LineSeries::new(points.clone(), colour.filled().stroke_width(2));
                plot.draw_series(line.point_size(if points.len() < 50 { 3 } else { 0 }))?
                    .label(*name)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour.stroke_width(2)));
            }
            if lines.len() > 1 {
                plot.configure_series_labels()
                    .label_font((FONT, 14))
                    .background_style(WHITE.mix(0.8))
                    .draw()?;
            }
        }
        image.present()?;
    }
    Ok(svg)
}
