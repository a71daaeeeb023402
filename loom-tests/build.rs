fn main() {
    println!("cargo::rustc-cfg=penstock_loom");
}
