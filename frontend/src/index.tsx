import { render as mount } from "preact";
import { embeddedSource } from "./data/embedded";
import { serverSource } from "./data/server";
import { followTheme } from "./host";
import { App } from "./shell/App";
import styles from "./styles/index.css";

/** TensorBoard calls this in the plugin's empty frame; an exported page calls it through the global below. */
export function render(): void {
  document.head.appendChild(document.createElement("style")).textContent = styles;
  document.documentElement.lang = "en";
  document.title ||= "DDP Buckets";
  followTheme((theme) => {
    document.documentElement.dataset.theme = theme;
  });
  const exported = document.getElementById("ddp-buckets-data")?.textContent;
  const source = exported ? embeddedSource(JSON.parse(exported)) : serverSource;
  mount(<App source={source} />, document.body.appendChild(document.createElement("div")));
}

Object.assign(globalThis, { ddpBucketsRender: render });
