//! Measures Musterpoint beside its peers in one run. `benches/run` sets up what it needs.

#[cfg(target_os = "linux")]
mod compare;

fn main() {
    #[cfg(target_os = "linux")]
    compare::main();
    #[cfg(not(target_os = "linux"))]
    eprintln!("the benchmarks need Linux");
}
