// Builds the one file that TensorBoard serves and that the HTML export embeds.
import { build } from "esbuild";

const stylesAsText = {
  name: "styles-as-text",
  setup(builder) {
    builder.onLoad({ filter: /\.css$/ }, async ({ path }) => {
      const styles = await build({ entryPoints: [path], bundle: true, minify: true, write: false });
      return { contents: styles.outputFiles[0].text, loader: "text" };
    });
  },
};

await build({
  entryPoints: ["src/index.tsx"],
  outfile: "../ddp_buckets_plugin/static/index.js",
  bundle: true,
  minify: true,
  format: "esm",
  target: "es2022",
  plugins: [stylesAsText],
  banner: { js: "/*! Includes Preact (MIT, Jason Miller) and d3 modules (ISC, Mike Bostock). */" },
  logLevel: "info",
});
